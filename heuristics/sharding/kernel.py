"""Compiles hot loops, but only for networks that are large enough to repay it."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import numba

from shardplan.heuristics.sharding.arcs import Arcs

Rest = ParamSpec("Rest")
Returned = TypeVar("Returned")

INTERPRETED_ENTRIES = 1_000
"""Loops over fewer values and table entries than this stay in Python."""


def kernel(
    function: Callable[Concatenate[Arcs, Rest], Returned],
) -> Callable[Concatenate[Arcs, Rest], Returned]:
    """The compiled form is cached on disk, and lets other threads run."""
    compiled = numba.njit(cache=True, nogil=True)(function)

    @wraps(function)
    def run(arcs: Arcs, /, *rest: Rest.args, **named: Rest.kwargs) -> Returned:
        small = len(arcs.tables) + arcs.starts[-1] < INTERPRETED_ENTRIES
        return (function if small else compiled)(arcs, *rest, **named)

    return run
