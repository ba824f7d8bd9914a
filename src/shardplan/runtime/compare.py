"""The outcome of running a plan, and the comparison that decides it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardplan.formats.arrays import Arrays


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

    Integers must be equal. Floats may differ by 1e-4 plus that share of the expected value. Below
    32 bits it is 1e-2, times the output's largest magnitude if above 1. NaN matches only NaN.
    """
    if not outputs.keys() >= expected.keys():
        return False, math.inf
    verdicts = [_compare(outputs[name], reference) for name, reference in expected.items()]
    return all(matches for matches, _ in verdicts), max((error for _, error in verdicts), default=0)


def _compare(actual: Any, expected: Any) -> tuple[bool, float]:
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return compare(*({str(i): a for i, a in enumerate(side)} for side in (actual, expected)))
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
    if expected.dtype.kind == "b" or "int" in expected.dtype.name:
        return bool(np.array_equal(actual, expected)), float(errors.max(initial=0))
    if expected.dtype.itemsize >= 4:
        share = margin = 1e-4
    else:
        # A whole model keeps float32 between its nodes, while parts round what they exchange.
        share, margin = 1e-2, 1e-2 * np.abs(right[np.isfinite(right)]).max(initial=1)
    close = np.allclose(left, right, rtol=share, atol=margin, equal_nan=True)
    return bool(close), float(errors.max(initial=0))
