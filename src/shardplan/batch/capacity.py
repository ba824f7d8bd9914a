"""Capacities given as a share of what each instance needs."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from shardplan.heuristics.model_sharding.styles import replicate
from shardplan.model.model_sharding.evaluate import forecast
from shardplan.model.model_sharding.problem import ModelProblem
from shardplan.model.placement.memory import peak_memory
from shardplan.model.placement.problem import PlacementProblem
from shardplan.model.reshard.evaluate import tile_bytes
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.result import Limits, Result
from shardplan.model.sharding.problem import ShardingProblem
from shardplan.model.weight_sync.problem import ManyProblem


def memory_share(memory: object) -> float | None:
    """0.5 for "50%", and None for anything that is no percentage."""
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*%\s*", str(memory))
    return float(match[1]) / 100 if match else None


def full_memory(result: Result[Any, Any]) -> int:
    """The bytes that "100%" stands for in this result's problem."""
    return _FULL_MEMORY[result.planner](result.problem)


def _whole_graph(problem: PlacementProblem) -> int:
    return peak_memory(problem, list(range(problem.num_nodes)))


def _larger_tile(problem: ReshardProblem) -> int:
    return max(int(tile_bytes(problem, end).max()) for end in (problem.source, problem.target))


def _larger_side(problem: ManyProblem) -> int:
    return int(np.max(problem.resident))


def _largest_strategies(problem: ShardingProblem) -> int:
    usages = np.where(problem.allowed, problem.usages, 0)
    largest = np.maximum.reduceat(usages, problem.starts[:-1])
    return int(problem.timeline.profile(largest).max(initial=0))


def _replicated_model(problem: ModelProblem) -> int:
    plan = replicate(problem, Limits())
    assert plan is not None
    return int(forecast(problem, plan).memory.max())


_FULL_MEMORY: dict[str, Callable[[Any], int]] = {
    "placement": _whole_graph,
    "reshard": _larger_tile,
    "reshard-many": _larger_side,
    "sharding": _largest_strategies,
    "model-sharding": _replicated_model,
}
