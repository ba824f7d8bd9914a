"""Lowers steps to point-to-point transfers that any runtime can follow."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardplan.model.layouts.boxes import Box, Shape, halves, overlap, volume
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.pieces import missing_pieces
from shardplan.model.reshard.steps import Step, StepKind, Steps, with_inputs


class Transfer(NamedTuple):
    """A box of the whole array, from one device to another. A reduction adds it on arrival."""

    sender: int
    receiver: int
    box: Box


class Exchange(NamedTuple):
    """Transfers that run together, and the boxes that each device keeps after them."""

    kind: StepKind
    transfers: Sequence[Transfer]
    holds: Mapping[int, Sequence[Box]]


def exchanges(shape: Shape, source: Layout, steps: Steps) -> Iterator[Exchange]:
    """Each step as the boxes that devices send, and those that they hold afterwards."""
    for before, step in with_inputs(source, steps):
        old, new = before.tiles(shape), step.layout.tiles(shape)
        if step.kind.in_groups:
            pairs = ((a, b) for group in step.groups for a in group for b in group if a != b)
            overlaps = (Transfer(a, b, overlap(old[a], new[b])) for a, b in pairs)
            transfers = [transfer for transfer in overlaps if volume(transfer.box)]
        else:
            pieces = missing_pieces(shape, before, step.layout)
            boxes = map(pieces.box, range(len(pieces)))
            transfers = list(map(Transfer, step.senders, pieces.receivers.tolist(), boxes))
        holds = {device: [tile] for device, tile in new.items()}
        if step.rounds == 1:
            yield Exchange(step.kind, transfers, holds)
        else:
            yield from _in_rounds(step, transfers, old, new)
            yield Exchange(StepKind.SLICE, [], holds)


def _in_rounds(
    step: Step, transfers: list[Transfer], old: Mapping[int, Box], new: Mapping[int, Box]
) -> Iterator[Exchange]:
    """A slice that cuts the tiles into parts, and then one send for each round."""
    common = {device: overlap(old[device], new[device]) for device in old.keys() & new.keys()}
    held: dict[int, dict[Box, None]] = defaultdict(dict)
    for device, box in sorted(common.items()):
        held[device][box] = None
    leaving = [(sender, box) for sender, _, box in transfers if box != common.get(sender)]
    for sender, box in leaving:
        held[sender] |= dict.fromkeys(halves(box, step.rounds))

    def holds() -> dict[int, list[Box]]:
        return {device: list(filter(volume, boxes)) for device, boxes in held.items()}

    yield Exchange(StepKind.SLICE, [], holds())
    for turn in range(step.rounds):
        parts = (whole._replace(box=halves(whole.box, step.rounds)[turn]) for whole in transfers)
        moving = [part for part in parts if volume(part.box)]
        for sender, box in leaving:
            held[sender].pop(halves(box, step.rounds)[turn], None)
        for _, receiver, box in moving:
            held[receiver][box] = None
        if moving:
            yield Exchange(StepKind.SEND, moving, holds())
