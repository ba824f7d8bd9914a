"""Traces each tile of a transformed array back to boxes of source tiles, from shapes alone."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import combinations
from operator import add
from typing import NamedTuple

from shardplan.model.layouts.boxes import Box, Shape, overlap, volume
from shardplan.model.layouts.layout import Layout
from shardplan.model.weight_sync.arrays import Devices, Output, Piece, Tiled
from shardplan.model.weight_sync.patches import (
    NO_DIM,
    PADDING,
    SOURCE,
    TARGET,
    Patch,
    check_count,
    clipped,
    skipping,
    unrolled,
)

_MOST_COMPARED = 64
"""Among more boxes of one source for one tile, only equal ones are found to overlap."""


class Flow(NamedTuple):
    """A piece, the devices that can supply it, and those that need it. A device may be both."""

    piece: Piece
    holders: Devices
    users: Devices


class Grid(NamedTuple):
    """Where a layout cuts each dim, and by their place among the cuts, the devices of each tile."""

    edges: list[list[int]]
    devices: dict[Shape, Devices]


@lru_cache(maxsize=1024)
def grid(shape: Shape, layout: Layout) -> Grid:
    """The tiles of a layout that are not empty."""
    tiles = {device: box for device, box in layout.tiles(shape).items() if volume(box)}
    edges = [sorted({e for box in tiles.values() for e in box[dim]}) for dim in range(len(shape))]
    devices = defaultdict(list)
    for device, box in tiles.items():
        devices[tuple(map(bisect_left, edges, (start for start, _ in box)))].append(device)
    return Grid(edges, {place: tuple(replicas) for place, replicas in devices.items()})


def flows(sources: Sequence[Tiled], outputs: Sequence[Output]) -> list[list[Flow]]:
    """The pieces of each output. A piece lies in one tile at either end.

    Unstacked layers differ only in where they start along dims that no source tile cuts. So each
    output is moved to 0 along those, traced once for all that are then equal, and moved back.
    """
    trace = cache(partial(_traced, sources))
    found = []
    for target, output in enumerate(outputs):
        patches = [patch for patch in output.patches if patch.source != PADDING]
        offsets = _offsets(sources, patches)
        at_zero = (_moved(patch, [-n for n in offsets[patch.source]]) for patch in patches)
        traced = trace(output._replace(patches=tuple(at_zero)))
        found.append([_placed(flow, offsets[flow.piece.source], target) for flow in traced])
    return found


def _offsets(sources: Sequence[Tiled], patches: Sequence[Patch]) -> dict[int, list[int]]:
    """By source, the first index that is read along each uncut dim, and 0 along the others."""
    starts = defaultdict(list)
    for patch in patches:
        starts[patch.source].append(patch.starts[SOURCE])
    offsets = {}
    for number, corners in starts.items():
        edges = grid(sources[number].shape, sources[number].layout).edges
        firsts = map(min, zip(*corners, strict=True))
        offsets[number] = [
            n if len(cuts) == 2 else 0 for n, cuts in zip(firsts, edges, strict=True)
        ]
    return offsets


def _moved(patch: Patch, offset: Sequence[int]) -> Patch:
    source, (start, target_start), loops, factors = patch
    return Patch(source, (tuple(map(add, start, offset)), target_start), loops, factors)


def _placed(flow: Flow, offset: Sequence[int], target: int) -> Flow:
    (source, _, box, dtype, patches), holders, users = flow
    if any(offset):
        box = tuple([(start + n, stop + n) for (start, stop), n in zip(box, offset, strict=True)])
        patches = tuple([_moved(patch, offset) for patch in patches])
    return Flow(Piece(source, target, box, dtype, patches), holders, users)


def _traced(sources: Sequence[Tiled], output: Output) -> list[Flow]:
    """The flows of an output that has no padding, as if it were target 0."""
    tiles = grid(output.shape, output.layout)
    groups: dict[tuple[Devices, Devices, int, tuple[float, ...]], list[Patch]] = defaultdict(list)
    count = 0
    for whole in output.patches:
        source = sources[whole.source]
        held = grid(source.shape, source.layout)
        for place, wanted in _cut(whole, TARGET, tiles.edges):
            for origin, patch in _cut(wanted, SOURCE, held.edges):
                key = held.devices[origin], tiles.devices[place], patch.source, patch.factors
                boxes = _as_boxes(patch, each_copy=output.quantization is not None)
                groups[key] += boxes
                count += len(boxes)
                check_count(count)
    dtype = output.sent_dtype
    return [
        Flow(Piece(source, 0, box, dtype, patches), holders, users)
        for (holders, users, source, _), group in groups.items()
        for box, patches in _by_box(group, merge=output.quantization is None)
    ]


def _cut(patch: Patch, side: int, edges: Sequence[Sequence[int]]) -> list[tuple[Shape, Patch]]:
    """The parts of a patch in each cell of a grid, each after the cell's place."""
    parts: list[tuple[Shape, Patch]] = [((), patch)]
    for dim, cuts in enumerate(edges):
        finer = []
        for place, part in parts:
            if len(cuts) == 2:
                finer.append(((*place, 0), part))
                continue
            start, stop = part.span(side, dim)
            for cell in range(bisect_right(cuts, start) - 1, bisect_left(cuts, stop)):
                inside = clipped(part, side, dim, cuts[cell], cuts[cell + 1])
                finer += [((*place, cell), each) for each in inside]
        parts = finer
    return parts


def _as_boxes(patch: Patch, each_copy: bool) -> list[Patch]:
    """Patches that each read a whole box of the source, and with `each_copy` repeat nothing."""
    if not each_copy and all(loop.steps[SOURCE] <= 1 for loop in patch.loops):
        return [patch]
    dims = range(len(patch.starts[SOURCE]))
    numbers = [number for dim in dims for number in skipping(patch, SOURCE, dim)]
    return list(unrolled(patch, numbers + (patch.along(SOURCE, NO_DIM) if each_copy else [])))


def _by_box(patches: list[Patch], merge: bool) -> Iterator[tuple[Box, tuple[Patch, ...]]]:
    """Boxes to send, with their patches. With `merge`, what lands twice is sent once.

    Quantised copies cannot be merged, since they may land in blocks with different scales.
    """
    boxes = [patch.hull(SOURCE) for patch in patches]
    if not merge or len(patches) == 1:
        yield from zip(boxes, zip(patches, strict=True), strict=True)
        return
    distinct = set(boxes)
    if len(distinct) <= _MOST_COMPARED and any(
        volume(overlap(*pair)) for pair in combinations(distinct, 2)
    ):
        edges = [sorted({e for span in spans for e in span}) for spans in zip(*boxes, strict=True)]
        cells = defaultdict(list)
        for place, part in (cut for patch in patches for cut in _cut(patch, SOURCE, edges)):
            box = tuple((cuts[i], cuts[i + 1]) for cuts, i in zip(edges, place, strict=True))
            cells[box].append(part)
    else:
        cells = defaultdict(list)
        for box, patch in zip(boxes, patches, strict=True):
            cells[box].append(patch)
    yield from ((box, tuple(parts)) for box, parts in cells.items())
