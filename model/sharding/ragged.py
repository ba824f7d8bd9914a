"""Rows of different lengths, stored end to end. Row `i` is `flat[starts[i]:starts[i + 1]]`."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardplan.model.arrays import Ints

Scalar = TypeVar("Scalar", bound=np.generic)


def offsets(lengths: Ints) -> Ints:
    """The `starts` of rows with these lengths."""
    return np.concatenate(([0], np.cumsum(lengths)), dtype=np.int64)


def owners(starts: Ints) -> Ints:
    """The row of each entry."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def spans(firsts: Ints, lengths: Ints) -> Ints:
    """The ranges `first:first + length`, end to end."""
    shifts: Ints = np.repeat(firsts - offsets(lengths)[:-1], lengths)
    return shifts + np.arange(len(shifts))


def positions(lengths: Ints) -> Ints:
    """The position of each entry in its row."""
    return spans(np.zeros_like(lengths), lengths)


def cells(heights: Ints, widths: Ints) -> tuple[Ints, Ints]:
    """The row and the column of each entry of row-major tables, counted through all tables."""
    lengths = np.repeat(widths, heights)
    return owners(offsets(lengths)), spans(np.repeat(offsets(widths)[:-1], heights), lengths)


def least(starts: Ints, flat: NDArray[Scalar]) -> NDArray[Scalar]:
    """The least entry of each row. No row may be empty."""
    return np.minimum.reduceat(flat, starts[:-1])


def argmin(starts: Ints, *keys: NDArray[Any]) -> Ints:
    """The position in each row of its least entry. Later keys break ties."""
    order: Ints = np.lexsort((*reversed(keys), owners(starts)))
    return order[starts[:-1]] - starts[:-1]


def totals(indices: Ints, amounts: NDArray[Scalar], length: int) -> NDArray[Scalar]:
    """For each index below `length`, the sum of the amounts that name it. For Booleans, any."""
    sums = np.zeros(length, amounts.dtype)
    np.add.at(sums, indices, amounts)
    return sums
