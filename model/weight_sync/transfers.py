"""Lowers a schedule to the copies of each round, for all ranks or for one."""

from functools import cache
from typing import NamedTuple

from shardplan.model.layouts.boxes import Box, volume
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.problem import Entry, SyncProblem, Template


class ArrayTransfer(NamedTuple):
    """A box of an array. A relay takes it from its target tile, others from their source tile."""

    array: Entry
    sender: int
    receiver: int
    box: Box
    relayed: bool


class SyncRound(NamedTuple):
    """Transfers that run together.

    Attributes
    ----------
    started
        The arrays whose target tiles are first written, beginning with what a device already has.
    finished
        The arrays whose source tiles are not read after this round.
    """

    started: list[Entry]
    transfers: list[ArrayTransfer]
    finished: list[Entry]


def rounds(problem: SyncProblem, schedule: SyncPlan, rank: int | None = None) -> list[SyncRound]:
    """The same rounds for every rank. With `rank`, they hold only the transfers that involve it."""

    @cache
    def hops(template: Template, part: int, routed_by: int) -> list[tuple[int, int, int, Box]]:
        routed = zip(
            template.deliveries, template.boxes(part), schedule.routings[routed_by], strict=True
        )
        return [
            (delay, sender, receiver, box)
            for delivery, box, route in routed
            for delay, sender, receiver in delivery.hops(route)
            if rank in (None, sender, receiver) and volume(box)
        ]

    lowered = [SyncRound([], [], []) for _ in range(schedule.num_waves + 1)]
    for parcel, wave, routed_by in zip(
        problem.parcels, schedule.waves, schedule.routed_by, strict=True
    ):
        entry = problem.arrays[parcel.array]
        if parcel.is_first:
            lowered[wave].started.append(entry)
        if parcel.is_last:
            lowered[wave].finished.append(entry)
        for delay, sender, receiver, box in hops(parcel.template, parcel.part, routed_by):
            lowered[wave + delay].transfers.append(
                ArrayTransfer(entry, sender, receiver, box, delay > 0)
            )
    return lowered
