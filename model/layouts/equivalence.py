"""Whether two layouts put the same data on every device, whatever their axes are called."""

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout


def equivalent(shape: Shape, first: Layout, second: Layout) -> bool:
    """Whether every device holds the same under both layouts."""
    return first.tiles(shape) == second.tiles(shape) and same_sums(first, second)


def same_sums(first: Layout, second: Layout) -> bool:
    """Whether each device holds the same summand of the pending sums under both layouts."""
    if first.summands == second.summands == 1:
        return True
    return np.array_equal(summand_numbers(first), summand_numbers(second))


def summand_numbers(layout: Layout) -> Ints:
    """By device, which summand of the pending sums it holds, or -1 outside the mesh."""
    numbers = np.full(devices_spanned(layout), -1, dtype=np.int64)
    numbers[list(layout.mesh.devices)] = layout.mesh.positions(layout.partial)
    return numbers


def devices_spanned(*layouts: Layout) -> int:
    """The length of an array that is indexed by the devices of `layouts`."""
    return 1 + max(max(layout.mesh.devices) for layout in layouts)
