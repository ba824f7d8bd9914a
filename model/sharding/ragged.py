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


def positions(lengths: Ints) -> Ints:
    """The position of each entry in its row."""
    return spans(np.zeros_like(lengths), lengths)


def spans(firsts: Ints, lengths: Ints) -> Ints:
    """The ranges `first:first + length`, end to end."""
    starts = offsets(lengths)
    return np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)


def least(starts: Ints, flat: NDArray[Any]) -> NDArray[Any]:
    """The least entry of each row. No row may be empty."""
    return np.minimum.reduceat(flat, starts[:-1])


def totals(indices: Ints, amounts: NDArray[Any], length: int) -> NDArray[Any]:
    """For each index below `length`, the sum of the amounts that name it."""
    sums = np.zeros(length, amounts.dtype)
    np.add.at(sums, indices, amounts)
    return sums
