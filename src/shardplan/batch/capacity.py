"""Capacities given as a share of what each instance needs."""

import re
from collections.abc import Callable
from typing import Any

from shardplan.model.errors import InputError
from shardplan.model.placement.memory import peak_memory
from shardplan.model.placement.problem import PlacementProblem
from shardplan.model.result import Result


def memory_share(memory: object) -> float | None:
    """0.5 for "50%", and None for anything that is no percentage."""
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*%\s*", str(memory))
    return float(match[1]) / 100 if match else None


def full_memory(result: Result[Any, Any]) -> int:
    """The bytes that "100%" stands for in this result's problem."""
    if result.planner not in _FULL_MEMORY:
        raise InputError(f"a {result.planner} problem takes its memory as a size, not a share")
    return _FULL_MEMORY[result.planner](result.problem)


def _whole_graph(problem: PlacementProblem) -> int:
    return peak_memory(problem, list(range(problem.num_nodes)))


_FULL_MEMORY: dict[str, Callable[[Any], int]] = {"placement": _whole_graph}
