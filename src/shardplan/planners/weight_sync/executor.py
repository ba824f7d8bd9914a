"""Executes a schedule of many arrays on one rank, for either backend."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from shardplan.model.layouts.boxes import Box, extent, index, volume
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.tiled_arrays import item_bytes
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.problem import Entry, SyncProblem
from shardplan.model.weight_sync.transfers import ArrayTransfer, SyncRound, rounds
from shardplan.runtime.backend import Backend
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.reductions import Array
from shardplan.runtime.sharded_array import ShardedArray, collected, require_layout

Tiles = dict[str, Array]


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
    rank = _Rank(world, sources)
    for entry in (entry for each in rounds for entry in each.started if preallocated):
        rank.allocate(entry)
    for started, transfers, finished in rounds:
        for entry in started:
            rank.start(entry)
        rank.exchange(transfers)
        for entry in finished if donate else ():
            sources.pop(entry.name, None)
    return rank.targets


class _Rank:
    def __init__(self, world: Communicator, sources: Tiles) -> None:
        self._world, self._sources = world, sources
        self.targets: Tiles = {}
        for tile in sources.values():
            world.hold(tile)

    def allocate(self, entry: Entry) -> None:
        change = entry.change
        tile = change.target.tiles(change.shape).get(self._world.rank)
        if tile is not None and entry.target_name not in self.targets:
            empty = np.empty(extent(tile), change.target_dtype)
            self.targets[entry.target_name] = self._world.hold(empty)

    def start(self, entry: Entry) -> None:
        self.allocate(entry)
        if (kept := entry.change.kept.get(self._world.rank)) is not None:
            self._in_target(entry, kept)[...] = self._in_source(entry, kept)

    def exchange(self, transfers: Sequence[ArrayTransfer]) -> None:
        rank = self._world.rank
        sends, outgoing = _buffers((t.receiver, t) for t in transfers if t.sender == rank)
        receives, incoming = _buffers((t.sender, t) for t in transfers if t.receiver == rank)
        for transfer, slot in outgoing:
            read = self._in_target if transfer.relayed else self._in_source
            slot[...] = read(transfer.array, transfer.box)
        self._world.exchange(sends, receives)
        for transfer, slot in incoming:
            self._in_target(transfer.array, transfer.box)[...] = slot

    def _in_source(self, entry: Entry, box: Box) -> Array:
        return self._view(self._sources[entry.name], entry, entry.change.source, box)

    def _in_target(self, entry: Entry, box: Box) -> Array:
        return self._view(self.targets[entry.target_name], entry, entry.change.target, box)

    def _view(self, tile: Array, entry: Entry, layout: Layout, box: Box) -> Array:
        return tile[index(box, layout.tiles(entry.change.shape)[self._world.rank])]


def _buffers(
    by_peer: Iterable[tuple[int, ArrayTransfer]],
) -> tuple[list[tuple[int, Array]], list[tuple[ArrayTransfer, Array]]]:
    """One buffer of bytes for each peer, and each transfer's typed view into it."""
    queues = defaultdict(list)
    for peer, transfer in by_peer:
        queues[peer].append(transfer)
    buffers, slots = [], []
    for peer, queue in queues.items():
        dtypes = [transfer.array.change.sent_dtype for transfer in queue]
        sizes = (volume(t.box) * item_bytes(dtype) for t, dtype in zip(queue, dtypes, strict=True))
        *edges, size = accumulate(sizes)
        buffers.append((peer, buffer := np.empty(size, np.uint8)))
        for transfer, dtype, part in zip(queue, dtypes, np.split(buffer, edges), strict=True):
            slots.append((transfer, part.view(dtype).reshape(extent(transfer.box))))
    return buffers, slots


def apply_schedule(
    backend: Backend,
    problem: SyncProblem,
    schedule: SyncPlan,
    arrays: Mapping[str, ShardedArray],
    out: Mapping[str, ShardedArray] | None = None,
) -> dict[str, ShardedArray]:
    """The arrays by target name. Ranks donate copies, so the caller's shards stay as they are."""
    for name, target_name, change in problem.arrays:
        require_layout(name, arrays.get(name), change.shape, change.dtype, change.source)
        if out is not None:
            wanted = change.shape, change.target_dtype, change.target
            require_layout(f"{target_name} in out", out.get(target_name), *wanted)
    ranks = range(backend.size)
    sources = [
        {e.name: arrays[e.name].shards[r] for e in problem.arrays if r in arrays[e.name].shards}
        for r in ranks
    ]
    program = partial(_follow_rounds, problem.donate, problem.preallocated)
    results = backend.run(program, [rounds(problem, schedule, r) for r in ranks], sources)
    return {
        name: collected(
            change.shape,
            change.target,
            {device: results[device][name] for device in change.target.mesh.devices},
            out[name] if out else None,
        )
        for _, name, change in problem.arrays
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
