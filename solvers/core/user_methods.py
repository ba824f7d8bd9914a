"""Users' own heuristics: finding one by name, and naming it when it goes wrong."""

import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from shardplan.model.errors import InputError, ShardplanError
from shardplan.model.result import Limits


def import_function(name: str) -> Callable[..., Any]:
    """The function called "module:function"."""
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:  # Importing runs the user's code.
        raise InputError(f"cannot import the method {name!r}: {error}") from error
    if not callable(function):
        raise InputError(f"the method {name!r} is not a function")
    return function


def guarded(
    name: str, heuristic: Callable[[Any, Limits], Any], evaluate: Callable[[Any, Any], object]
) -> Callable[[Any, Limits], Any]:
    """The heuristic, with its faults as `InputError`s, and with lists and arrays as tuples."""

    def call(problem: Any, limits: Limits) -> Any:
        try:
            plan = heuristic(problem, limits)
        except (ShardplanError, MemoryError):
            raise
        except Exception as error:
            raise InputError(f"the method {name!r} failed{_described(error)}") from error
        if plan is None:
            return None
        try:
            if isinstance(plan, list | tuple | np.ndarray) and not hasattr(plan, "_fields"):
                plan = tuple(item.item() if isinstance(item, np.generic) else item for item in plan)
            evaluate(problem, plan)
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            raise InputError(f"the method {name!r} returned {plan!r:.60}, not a plan") from error
        return plan

    return call


def _described(error: Exception) -> str:
    callees = traceback.extract_tb(error.__traceback__)[1:]
    place = f" at {callees[0].filename}, line {callees[0].lineno}" if callees else ""
    return f"{place}: {type(error).__name__}: {error}"
