"""Capacities given as a share of what each instance needs."""

import re
from typing import Any

from shardplan.model.result import Result
from shardplan.planners.registry import kind_of


def memory_share(memory: object) -> float | None:
    """0.5 for "50%", and None for anything that is no percentage."""
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*%\s*", str(memory))
    return float(match[1]) / 100 if match else None


def full_memory(result: Result[Any, Any]) -> int:
    """The bytes that "100%" stands for in this result's problem."""
    return kind_of(result.planner).full_memory(result.problem)
