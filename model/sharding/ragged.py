"""Rows of different lengths, stored end to end. Row `i` is `flat[starts[i]:starts[i + 1]]`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def offsets(lengths: Ints) -> Ints:
    """The `starts` of rows with these lengths."""
    return np.concatenate(([0], np.cumsum(lengths)), dtype=np.int64)


def owners(starts: Ints) -> Ints:
    """The row of each entry."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def argmin(starts: Ints, *keys: NDArray[Any]) -> Ints:
    """The position in each row of its least entry. Later keys break ties."""
    return np.lexsort((*reversed(keys), owners(starts)))[starts[:-1]] - starts[:-1]
