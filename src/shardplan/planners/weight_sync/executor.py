"""Executes a schedule of many arrays on one rank, for either backend."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from shardplan.model.layouts.boxes import extent
from shardplan.model.weight_sync.changes import Bundle
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.problem import SyncProblem, sources_of, targets_of
from shardplan.model.weight_sync.transfers import ArrayTransfer, SyncRound, rounds
from shardplan.planners.weight_sync.tiles import RankTiles, Tiles
from shardplan.runtime.backend import Backend
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.reductions import Array
from shardplan.runtime.sharded_array import ShardedArray, collected, require_layout


def run_rounds(
    world: Communicator,
    rounds: Sequence[SyncRound],
    sources: Tiles,
    donate: bool,
    preallocated: bool,
) -> Tiles:
    """This rank's tiles by target name. `rounds` are this rank's own.

    With `donate`, tiles leave `sources` as soon as they are sent.
    """
    tiles = RankTiles(world, sources)
    entries = [entry for each in rounds for entry in each.started]
    for entry in entries:
        tiles.find_maxima(entry, shared=True)
        if preallocated:
            tiles.allocate(entry)
    for started, transfers, finished in rounds:
        for entry in started:
            tiles.allocate(entry)
            tiles.find_maxima(entry, shared=False)
            for piece in entry.change.kept.get(world.rank, ()):
                tiles.write(entry, piece, tiles.read(entry, piece))
        _exchange(world, tiles, transfers)
        for entry in finished:
            tiles.release(entry, donate)
    for entry in entries:
        if isinstance(entry, Bundle):
            tiles.pad(entry)
    return tiles.targets


def _exchange(world: Communicator, tiles: RankTiles, transfers: Sequence[ArrayTransfer]) -> None:
    sends, outgoing = _buffers((t.receiver, t) for t in transfers if t.sender == world.rank)
    receives, incoming = _buffers((t.sender, t) for t in transfers if t.receiver == world.rank)
    for transfer, slot in outgoing:
        read = tiles.read_back if transfer.relayed else tiles.read
        slot[...] = read(transfer.array, transfer.piece)
    world.exchange(sends, receives)
    for transfer, slot in incoming:
        tiles.write(transfer.array, transfer.piece, slot)


def _buffers(
    by_peer: Iterable[tuple[int, ArrayTransfer]],
) -> tuple[list[tuple[int, Array]], list[tuple[ArrayTransfer, Array]]]:
    """One buffer of bytes for each peer, and each transfer's typed view into it."""
    queues = defaultdict(list)
    for peer, transfer in by_peer:
        queues[peer].append(transfer)
    buffers, slots = [], []
    for peer, queue in queues.items():
        *edges, size = accumulate(transfer.piece.size for transfer in queue)
        buffers.append((peer, buffer := np.empty(size, np.uint8)))
        for transfer, part in zip(queue, np.split(buffer, edges), strict=True):
            piece = transfer.piece
            slots.append((transfer, part.view(piece.dtype).reshape(extent(piece.box))))
    return buffers, slots


def apply_schedule(
    backend: Backend,
    problem: SyncProblem,
    schedule: SyncPlan,
    arrays: Mapping[str, ShardedArray],
    out: Mapping[str, ShardedArray] | None = None,
) -> dict[str, ShardedArray]:
    """The arrays by target name. Ranks donate copies, so the caller's shards stay as they are."""
    given, wanted = sources_of(problem), targets_of(problem)
    for name, source in given.items():
        require_layout(name, arrays.get(name), *source)
    if out is not None:
        for name, target in wanted.items():
            require_layout(f"{name} in out", out.get(name), *target)
    ranks = range(backend.size)
    sources = [{n: arrays[n].shards[r] for n in given if r in arrays[n].shards} for r in ranks]
    program = partial(_follow_rounds, problem.donate, problem.preallocated)
    results = backend.run(program, [rounds(problem, schedule, r) for r in ranks], sources)
    return {
        name: collected(
            shape,
            layout,
            {device: results[device][name] for device in layout.mesh.devices},
            out[name] if out else None,
        )
        for name, (shape, _, layout) in wanted.items()
    }


def _follow_rounds(
    donate: bool,
    preallocated: bool,
    world: Communicator,
    rank_rounds: list[SyncRound],
    sources: Tiles,
) -> Tiles:
    tiles = {name: tile.copy() for name, tile in sources.items()}
    return run_rounds(world, rank_rounds, tiles, donate=donate, preallocated=preallocated)
