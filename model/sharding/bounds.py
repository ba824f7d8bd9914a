"""What can be proven by looking at each node and edge alone."""

import numpy as np

from shardplan.model.sharding.problem import FORBIDDEN, ShardingProblem
from shardplan.model.sharding.ragged import Ints


def lower_bound(problem: ShardingProblem) -> int:
    """The cheapest entry of every node and edge."""
    return sum(sum(least.tolist()) for least in _least_costs(problem))


def obstacle(problem: ShardingProblem) -> str | None:
    """A reason why no plan exists, if a simple one does."""
    for what, least in zip(("node", "edge"), _least_costs(problem), strict=True):
        for index in np.flatnonzero(least >= FORBIDDEN):
            return f"every choice at {what} {index} is forbidden"
    usages = np.where(problem.allowed, problem.usages, np.iinfo(np.int64).max)
    profile = problem.timeline.profile(np.minimum.reduceat(usages, problem.starts[:-1]))
    peak = int(profile.max(initial=0))
    if problem.limit is not None and peak > problem.limit:
        return (
            f"the nodes live at time {problem.timeline.times[profile.argmax()]} use at least "
            f"{peak:,}, which is {peak - problem.limit:,} above the limit of {problem.limit:,}"
        )
    return None


def _least_costs(problem: ShardingProblem) -> tuple[Ints, Ints]:
    return (
        np.minimum.reduceat(problem.costs, problem.starts[:-1]),
        np.minimum.reduceat(problem.edge_costs, problem.table_starts[:-1]),
    )
