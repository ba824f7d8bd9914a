"""What each device lacks of its next tile, as pieces of the tiles that are held now."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.layouts.boxes import Box, Shape, halves, volume, whole
from shardplan.model.layouts.layout import Layout


def tile_numbers(layout: Layout, num_devices: int) -> Ints:
    """By device, the row-major number of its tile, or -1 outside the mesh."""
    numbers = np.full(num_devices, -1, dtype=np.int64)
    numbers[list(layout.mesh.devices)] = layout.mesh.positions(layout.split)
    return numbers


def holders(layout: Layout) -> Ints:
    """By tile number, the devices that hold it."""
    return layout.mesh.groups(layout.split).T


def holdings(layout: Layout, shape: Shape, num_devices: int) -> Ints:
    """By device, the spans of its tile, after one more that is empty outside the mesh."""
    spans = np.zeros((num_devices, 1 + len(shape), 2), dtype=np.int64)
    devices = list(layout.mesh.devices)
    spans[devices, 0, 1] = 1
    spans[devices, 1:] = layout.spans(shape)
    return spans


def volumes(spans: Ints) -> Ints:
    """The number of elements in each box of an array of boxes."""
    sizes: Ints = (spans[..., 1] - spans[..., 0]).prod(axis=-1)
    return sizes


def common_volumes(first: Ints, second: Ints) -> Ints:
    """The number of elements that each pair of boxes shares."""
    widths = np.minimum(first[..., 1], second[..., 1]) - np.maximum(first[..., 0], second[..., 0])
    sizes: Ints = np.maximum(widths, 0).prod(axis=-1)
    return sizes


def totals(devices: Ints, sizes: Ints, num_devices: int) -> Ints:
    """The sum of `sizes` for each device."""
    sums = np.zeros(num_devices, dtype=np.int64)
    np.add.at(sums, devices, sizes)
    return sums


def most_lacking(before: Ints, after: Ints) -> int:
    """The most elements of its next tile that any device lacks."""
    return int((volumes(after) - common_volumes(before, after)).max())


@dataclass(frozen=True, eq=False)
class Pieces:
    """Parts of source tiles, in the order of tile number and then receiver."""

    tiles: Ints
    receivers: Ints
    spans: Ints

    def __len__(self) -> int:
        return len(self.tiles)

    @cached_property
    def sizes(self) -> Ints:
        return volumes(self.spans)

    def box(self, piece: int) -> Box:
        return tuple((start, stop) for start, stop in self.spans[piece].tolist())

    def part_sizes(self, rounds: int) -> tuple[Ints, Ints]:
        """Each piece's row in a table, and that table of sizes by round."""
        extents, rows = self._extents
        table = [[volume(part) for part in halves(whole(shape), rounds)] for shape in extents]
        return rows, np.array(table, dtype=np.int64).reshape(-1, rounds)

    @cached_property
    def _extents(self) -> tuple[list[Shape], Ints]:
        widths = self.spans[..., 1] - self.spans[..., 0]
        rows = np.zeros_like(self.tiles)
        for column in widths.T:  # Several times faster than finding distinct rows at once.
            values, numbers = np.unique(column, return_inverse=True)
            rows = rows * len(values) + numbers
        _, examples, rows = np.unique(rows, return_index=True, return_inverse=True)
        return list(map(tuple, widths[examples].tolist())), rows


@lru_cache(maxsize=8)
def missing_pieces(shape: Shape, before: Layout, after: Layout) -> Pieces:
    """Every non-empty overlap of a tile of `before` with the next tile of a device without it."""
    before = before.with_rank(len(shape))
    receivers, spans = np.array(after.mesh.devices), after.spans(shape)
    tiles = np.zeros_like(receivers)
    for dim, axes in enumerate(before.spec):
        _, examples = np.unique(before.mesh.positions(axes), return_index=True)
        starts, stops = before.spans(shape)[examples, dim].T
        first = np.searchsorted(stops, spans[:, dim, 0], side="right")
        counts = np.maximum(np.searchsorted(starts, spans[:, dim, 1]) - first, 0)
        rows = np.repeat(np.arange(len(counts)), counts)
        along = first[rows] + np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        receivers, spans, tiles = receivers[rows], spans[rows], tiles[rows] * len(starts) + along
        spans[:, dim] = np.clip(spans[:, dim], starts[along, None], stops[along, None])
    held = tile_numbers(before, 1 + max(before.mesh.devices + after.mesh.devices))
    order = np.lexsort((receivers, tiles))
    order = order[((held[receivers] != tiles) & (volumes(spans) > 0))[order]]
    return Pieces(tiles[order], receivers[order], spans[order])
