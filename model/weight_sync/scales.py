"""Which devices find the scale of each block of a quantised array, and who else needs it.

Senders quantise, so every holder of part of a block needs the block's largest magnitude. Where a
block spans source tiles, its holders first combine their maxima by a reduce-scatter and an
all-gather. Blocks are handled in *cells*: boxes of blocks with the same holders and the same users.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from shardplan.model.layouts.boxes import Box, Shape, halves, volume
from shardplan.model.weight_sync.arrays import MAXIMA, SCALE_DTYPE, SCALES, Devices, Output, Piece
from shardplan.model.weight_sync.patches import TARGET, Patch, check_count, skipping, unrolled
from shardplan.model.weight_sync.tracing import Flow, grid

Spans = list[tuple[int, int]]


class MaximaCopy(NamedTuple):
    """Maxima that go to the owner of some blocks in turn 0, or come back from it in turn 1."""

    turn: int
    sender: int
    receiver: int
    piece: Piece


class Scaling(NamedTuple):
    """How the scales of one output come about.

    Attributes
    ----------
    target
        The number of the array of scales.
    tables
        By device, the blocks whose maxima it keeps: every combination of some spans of each dim.
    weights
        The flows of the output, from which their holders find those maxima.
    exchange, flows
        The maxima that are combined before any weight is sent, and the scales for the users.
    """

    target: int
    tables: dict[int, list[Spans]]
    weights: list[Flow]
    exchange: list[MaximaCopy]
    flows: list[Flow]

    def table_shape(self, device: int) -> Shape:
        return tuple(sum(stop - start for start, stop in spans) for spans in self.tables[device])


def scaling(output: Output, weights: list[Flow], target: int) -> Scaling:
    """The scaling of a quantised output with these flows. Blocks of padding alone need none."""
    scales = output.scales
    tiles = grid(scales.shape, scales.layout)
    touched = {
        (flow.holders, _blocks(flow.piece.patches[0], output.block)): None for flow in weights
    }
    edges = [
        sorted({*cuts, *(edge for _, blocks in touched for span in blocks[dim] for edge in span)})
        for dim, cuts in enumerate(tiles.edges)
    ]
    cells: dict[Shape, dict[Devices, None]] = defaultdict(dict)
    count = 0
    for holders, blocks in touched:
        places = list(map(_places, edges, blocks))
        count += math.prod(map(len, places))
        check_count(count)
        for cell in product(*places):
            cells[cell][holders] = None

    exchange, flows = list[MaximaCopy](), list[Flow]()
    boxes = defaultdict(list)
    for number, (cell, sharers) in enumerate(cells.items()):
        box = tuple((cuts[i], cuts[i + 1]) for cuts, i in zip(edges, cell, strict=True))
        informed = tuple(dict.fromkeys(device for holders in sharers for device in holders))
        for device in informed:
            boxes[device].append(box)
        piece = Piece(SCALES, target, box, SCALE_DTYPE)
        if len(sharers) > 1:
            exchange += _combined(piece._replace(source=MAXIMA), list(sharers), informed, number)
            check_count(len(exchange))
        tile = tuple(
            bisect_right(c, start) - 1 for c, (start, _) in zip(tiles.edges, box, strict=True)
        )
        for user in (device for device in tiles.devices[tile] if device in informed):
            flows.append(Flow(piece, (user,), (user,)))
        if others := tuple(device for device in tiles.devices[tile] if device not in informed):
            flows.append(Flow(piece, list(sharers)[number % len(sharers)], others))
    tables = {
        device: [sorted(set(spans)) for spans in zip(*held, strict=True)]
        for device, held in boxes.items()
    }
    return Scaling(target, tables, weights, exchange, flows)


def _blocks(patch: Patch, block: Shape) -> tuple[Box, ...]:
    """For each dim, the spans of the blocks that a patch lands in."""
    found = []
    for dim, width in enumerate(block):
        runs = (p.span(TARGET, dim) for p in unrolled(patch, skipping(patch, TARGET, dim, width)))
        found.append(tuple((start // width, -(-stop // width)) for start, stop in runs))
    return tuple(found)


def _places(cuts: Sequence[int], spans: Box) -> list[int]:
    ranges = (range(bisect_left(cuts, start), bisect_left(cuts, stop)) for start, stop in spans)
    return sorted({place for places in ranges for place in places})


def _combined(
    piece: Piece, sharers: Sequence[Devices], informed: Devices, first: int
) -> Iterable[MaximaCopy]:
    """Devices own a share of the cell each, in turn from `first`, so that none gets it all."""
    shares = halves(piece.box, 1 << (len(sharers).bit_length() - 1))
    for number, box in enumerate(filter(volume, shares), first):
        owner, share = informed[number % len(informed)], piece._replace(box=box)
        senders = {holders[number % len(holders)] for holders in sharers if owner not in holders}
        yield from (MaximaCopy(0, sender, owner, share) for sender in sorted(senders))
        yield from (MaximaCopy(1, owner, device, share) for device in informed if device != owner)
