"""Lowers a schedule to the copies of each round, for all ranks or for one."""

from functools import cache
from typing import NamedTuple

from shardplan.model.weight_sync.arrays import Piece
from shardplan.model.weight_sync.changes import AnyEntry
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.problem import SyncProblem, Template


class ArrayTransfer(NamedTuple):
    """A piece of an array. A relay takes it from its target tile, others from their source tile."""

    array: AnyEntry
    sender: int
    receiver: int
    piece: Piece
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

    started: list[AnyEntry]
    transfers: list[ArrayTransfer]
    finished: list[AnyEntry]


def rounds(problem: SyncProblem, schedule: SyncPlan, rank: int | None = None) -> list[SyncRound]:
    """The same rounds for every rank. With `rank`, they hold only the transfers that involve it."""

    @cache
    def hops(template: Template, part: int, routed_by: int) -> list[tuple[int, int, int, Piece]]:
        return [
            (delay, sender, receiver, share)
            for delivery, route in zip(
                template.deliveries, schedule.routings[routed_by], strict=True
            )
            for delay, sender, receiver in delivery.hops(route)
            if rank in (None, sender, receiver)
            for piece in delivery.pieces
            for share in piece.share(part, template.parts)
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
        for delay, sender, receiver, piece in hops(parcel.template, parcel.part, routed_by):
            lowered[wave + delay].transfers.append(
                ArrayTransfer(entry, sender, receiver, piece, delay > 0)
            )
    return _maxima_rounds(problem, rank) + lowered


def _maxima_rounds(problem: SyncProblem, rank: int | None) -> list[SyncRound]:
    exchanges = [
        (entry, scaling.exchange)
        for entry in problem.arrays
        for scaling in entry.change.scalings.values()
        if scaling.exchange
    ]
    lowered = [SyncRound([], [], []) for _ in range(2 if exchanges else 0)]
    for entry, exchange in exchanges:
        for turn, sender, receiver, piece in exchange:
            if rank in (None, sender, receiver):
                lowered[turn].transfers.append(ArrayTransfer(entry, sender, receiver, piece, False))
    return lowered
