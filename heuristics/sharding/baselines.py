"""Rules that look at each node alone."""

from shardplan.model.result import Limits
from shardplan.model.sharding.problem import Choice, ShardingProblem
from shardplan.model.sharding.ragged import argmin


def cheapest(problem: ShardingProblem, limits: Limits) -> Choice:
    """Each node's cheapest strategy, whatever its edges and the memory say."""
    return tuple(argmin(problem.starts, problem.costs, problem.usages).tolist())


def least_memory(problem: ShardingProblem, limits: Limits) -> Choice:
    """Each node's smallest strategy, whatever its edges say."""
    return tuple(argmin(problem.starts, ~problem.allowed, problem.usages, problem.costs).tolist())
