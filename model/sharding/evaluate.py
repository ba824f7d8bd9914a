"""The cost and feasibility of a choice of strategies, in exact integers."""

from collections.abc import Iterator

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.errors import some_of
from shardplan.model.result import Evaluation
from shardplan.model.sharding.problem import FORBIDDEN, Choice, ShardingProblem


def evaluate(problem: ShardingProblem, choice: Choice) -> Evaluation:
    """The exact cost of a choice, its peak bytes, and the rules that it breaks."""
    if fault := malformation(problem, choice):
        return Evaluation(FORBIDDEN, (fault,))
    node_costs, edge_costs = chosen_costs(problem, choice)
    profile = memory_profile(problem, choice)
    return Evaluation(
        sum(node_costs.tolist()) + sum(edge_costs.tolist()),  # Totals can pass 64 bits.
        tuple(_violations(problem, node_costs, edge_costs, profile)),
        {"device": int(profile.max(initial=0))},
    )


def malformation(problem: ShardingProblem, choice: Choice) -> str | None:
    """Why `choice` is not one strategy for each node, if it is not."""
    if len(choice) != problem.num_nodes:
        return f"it has {len(choice)} strategies for {problem.num_nodes} nodes"
    picks = np.array(choice)
    invalid = np.flatnonzero((picks < 0) | (picks >= problem.sizes) | (picks % 1 != 0))
    if invalid.size:
        return f"node {invalid[0]} has no strategy {picks[invalid[0]]}"
    return None


def chosen_costs(problem: ShardingProblem, choice: Choice) -> tuple[Ints, Ints]:
    """What each node and each edge costs."""
    picks = np.array(choice, np.int64)
    tails, heads = problem.edges.T
    entries = problem.table_starts[:-1] + picks[tails] * problem.sizes[heads] + picks[heads]
    return problem.costs[problem.starts[:-1] + picks], problem.edge_costs[entries]


def memory_profile(problem: ShardingProblem, choice: Choice) -> Ints:
    """The live usage at each moment of the problem's timeline."""
    picks = np.array(choice, np.int64)
    return problem.timeline.profile(problem.usages[problem.starts[:-1] + picks])


def _violations(
    problem: ShardingProblem, node_costs: Ints, edge_costs: Ints, profile: Ints
) -> Iterator[str]:
    for what, costs in (("node", node_costs), ("edge", edge_costs)):
        if forbidden := np.flatnonzero(costs >= FORBIDDEN).tolist():
            yield f"it makes a forbidden choice at {what} {some_of(forbidden)}"
    if problem.limit is not None and profile.max(initial=0) > problem.limit:
        time = problem.timeline.times[profile.argmax()]
        yield f"it uses {profile.max():,} at time {time}, above the limit of {problem.limit:,}"
