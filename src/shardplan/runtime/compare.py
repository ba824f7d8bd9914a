"""The outcome of running a plan, and the comparison that decides it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shardplan.formats.arrays import Arrays
from shardplan.model.errors import some_of


@dataclass(frozen=True)
class RunOptions:
    """`backend` is "sim" or "mpi". Inputs that are not given are drawn with `seed`."""

    backend: str = "sim"
    inputs: Arrays | None = None
    seed: int = 0


@dataclass(frozen=True)
class RunReport:
    """How a plan's outputs compare with the reference.

    Attributes
    ----------
    collectives
        How often each kind of communication ran.
    details
        Further counts that a planner reports, as plain data.
    """

    matches: bool
    max_abs_error: float
    collectives: Mapping[str, int]
    outputs: Arrays = field(repr=False)
    details: Mapping[str, Any] = field(default_factory=dict)


def compare(outputs: Mapping[str, Any], expected: Mapping[str, Any]) -> tuple[bool, float]:
    """Whether all outputs match, and the largest absolute difference.

    Integers must be equal, floats must lie within their `_margins`, and NaN matches only NaN.
    Nothing matches a reference whose floats are all NaN, since any plan would.
    """
    if not outputs.keys() >= expected.keys():
        return False, math.inf
    matches, error = _compare_all((outputs[name], value) for name, value in expected.items())
    return matches and not _is_all_nan(list(expected.values())), error


def nan_details(expected: Mapping[str, Any]) -> dict[str, str]:
    """For a report's details: the outputs that prove nothing, if there are any."""
    names = [name for name, value in expected.items() if _is_all_nan(value)]
    if not names:
        return {}
    return {"unchecked": f"the whole model gives only NaN for {some_of(names)}; try other --inputs"}


def _is_all_nan(value: Any) -> bool:
    floats = [array for array in _arrays(value) if array.size and _is_float(array)]
    return bool(floats) and all(np.isnan(array).all() for array in floats)


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays(item)
    elif value is not None:
        yield np.asarray(value)


def _is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name


def _compare_all(pairs: Iterable[tuple[Any, Any]]) -> tuple[bool, float]:
    verdicts = [_compare(*pair) for pair in pairs]
    return all(matches for matches, _ in verdicts), max((error for _, error in verdicts), default=0)


def _compare(actual: Any, expected: Any) -> tuple[bool, float]:
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return _compare_all(zip(actual, expected, strict=True))
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        actual, expected = (
            np.array([side[key] for key in expected]) for side in (actual, expected)
        )
    if actual is None and expected is None:
        return True, 0.0
    if not all(isinstance(side, np.ndarray) for side in (actual, expected)):
        return False, math.inf
    if actual.shape != expected.shape:
        return False, math.inf
    if expected.dtype.kind in "OSU":
        return (True, 0.0) if np.array_equal(actual, expected) else (False, math.inf)
    left, right = actual.astype(np.float64), expected.astype(np.float64)
    same = (left == right) | (np.isnan(left) & np.isnan(right))
    errors = np.nan_to_num(np.abs(left[~same] - right[~same]), nan=math.inf, posinf=math.inf)
    largest = float(errors.max(initial=0))
    if not _is_float(expected):
        return bool(np.array_equal(actual, expected)), largest
    margins = _margins(right, expected.dtype)[~same]
    return math.isfinite(largest) and bool(np.all(errors <= margins)), largest


def _margins(expected: NDArray[np.float64], dtype: np.dtype[Any]) -> NDArray[np.float64]:
    """How far each element may be off: a share of its own size plus the output's scale.

    The scale covers sums that cancel. It is the largest magnitude, unless that is far above the
    usual ones, as the -1e9 of a mask is, which would otherwise hide every error.
    """
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    # A whole model keeps float32 between its nodes, while parts round what they exchange.
    share = 1e-4 if limits.bits >= 32 else max(1e-2, float(limits.eps))
    sizes = np.abs(expected)
    telling = sizes[np.isfinite(sizes) & (sizes > 0)]
    scale = min(telling.max(), max(1, 10 * np.quantile(telling, 0.25))) if telling.size else 0
    return np.asarray(share * (sizes + scale) + 2 * float(limits.smallest_subnormal))
