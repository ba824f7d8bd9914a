"""What can be proven by looking at each node and edge alone."""

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.sharding.problem import FORBIDDEN, ShardingProblem
from shardplan.model.sharding.ragged import least


def lower_bound(problem: ShardingProblem) -> int:
    """The cheapest entry of every node and edge."""
    return sum(sum(costs.tolist()) for costs in _least_costs(problem))


def obstacle(problem: ShardingProblem) -> str | None:
    """A reason why no plan exists, if a simple one does."""
    for what, costs in zip(("node", "edge"), _least_costs(problem), strict=True):
        forbidden = np.flatnonzero(costs >= FORBIDDEN)
        if forbidden.size:
            return f"every choice at {what} {forbidden[0]} is forbidden"
    usages = np.where(problem.allowed, problem.usages, np.iinfo(np.int64).max)
    profile = problem.timeline.profile(least(problem.starts, usages))
    peak = int(profile.max(initial=0))
    if problem.limit is not None and peak > problem.limit:
        return (
            f"the nodes live at time {problem.timeline.times[profile.argmax()]} use at least "
            f"{peak:,}, which is {peak - problem.limit:,} above the limit of {problem.limit:,}"
        )
    return None


def _least_costs(problem: ShardingProblem) -> tuple[Ints, Ints]:
    return least(problem.starts, problem.costs), least(problem.table_starts, problem.edge_costs)
