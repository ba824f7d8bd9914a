"""The collectives between tile counts, whichever factors make those counts.

A step's bytes and memory depend only on how many tiles each dim has before and after, and there are
few such counts. Distances between them therefore bound the search over layouts from below, and rule
out what cannot fit. Rink et al. (2021) search for a reshard among tile shapes in this way.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.heuristics.reshard.factors import TileCounts, divisors
from shardplan.model.arrays import Ints
from shardplan.model.layouts.boxes import Shape
from shardplan.model.reshard.steps import StepKind, traffic

_FINER, _COARSER, _UNRELATED = 1, 2, 4
_KINDS = tuple(StepKind)


class CountMove(NamedTuple):
    """A step to `counts` in groups of `members`. The sizes are those of `Traffic`, in bytes."""

    kind: StepKind
    counts: TileCounts
    members: int
    buffer: int
    memory: int
    received: int


class CountGraph:
    """All tile counts of an array on some number of devices, and the moves between them."""

    def __init__(
        self,
        shape: Shape,
        itemsize: int,
        num_devices: int,
        ends: Sequence[TileCounts],
        free_dims: int,
    ) -> None:
        """Counts divide those of an end. In `free_dims` dims, they may also divide the size."""
        self.all_counts = _all_counts(shape, num_devices, ends, free_dims)
        self._numbers = {counts: number for number, counts in enumerate(self.all_counts)}
        table = np.array(self.all_counts, dtype=np.int64)
        rows = _all_moves(shape, itemsize, table[:, :-1], table[:, -1])
        # Large moves come first, so that one step wins a tie with several that add up to it.
        self._rows = rows[np.lexsort((-rows[:, -1], rows[:, 0]))]
        self._firsts = np.searchsorted(self._rows[:, 0], np.arange(len(table) + 1))
        self._listed: dict[TileCounts, list[CountMove]] = {}

    def moves(self, counts: TileCounts) -> list[CountMove]:
        if counts not in self._listed:
            number = self._numbers[counts]
            first, stop = self._firsts[number], self._firsts[number + 1]
            self._listed[counts] = self._as_moves(self._rows[first:stop])
        return self._listed[counts]

    def distances(
        self, exits: Mapping[TileCounts, float], weigh: Callable[[CountMove], float]
    ) -> dict[TileCounts, float]:
        """By tile counts, the least weight of the moves to an exit, plus that exit's value.

        A move's weight may depend on anything but the counts that it leads to.
        """
        tails, heads, kinds, members, buffers = self._rows.T[:5]
        sizes = np.unique(buffers, return_inverse=True)[1]
        keys = (sizes * (members.max(initial=0) + 1) + members) * len(_KINDS) + kinds
        _, examples, alike = np.unique(keys, return_index=True, return_inverse=True)
        weights = np.array([weigh(move) for move in self._as_moves(self._rows[examples])])[alike]
        known = np.array(
            [exits.get(counts, math.inf) for counts in self.all_counts], dtype=np.float64
        )
        while True:
            shorter = known.copy()
            np.minimum.at(shorter, tails, weights + known[heads])
            if np.array_equal(shorter, known):
                return dict(zip(self.all_counts, known.tolist(), strict=True))
            known = shorter

    def _as_moves(self, rows: Ints) -> list[CountMove]:
        return [
            CountMove(_KINDS[kind], self.all_counts[to], *sizes)
            for _, to, kind, *sizes in rows.tolist()
        ]


def _all_counts(
    shape: Shape, num_devices: int, ends: Sequence[TileCounts], free_dims: int
) -> list[TileCounts]:
    def preference(dim: int) -> tuple[bool, int]:
        return all(end[dim] == 1 for end in ends), -shape[dim]

    free = sorted(range(len(shape)), key=preference)[:free_dims]
    all_counts: list[TileCounts] = [()]
    for place in range(len(shape) + 1):
        wholes = [end[place] for end in ends] + ([shape[place]] if place in free else [])
        counts = [c for c in divisors(num_devices) if any(whole % c == 0 for whole in wholes)]
        all_counts = [
            (*f, c) for f in all_counts for c in counts if num_devices % (math.prod(f) * c) == 0
        ]
    return all_counts


def _all_moves(shape: Shape, itemsize: int, counts: Ints, summands: Ints) -> Ints:
    """A row for each move: the counts at its ends, its kind, and the figures of a `CountMove`."""
    change = np.zeros((len(counts), len(counts)), dtype=np.uint8)
    for size, column in zip(shape, counts.T, strict=True):
        change |= _changes(size, column)
    tails, heads = np.nonzero(change < _UNRELATED)
    how = change[tails, heads]
    before, after = counts[tails], counts[heads]
    splits = np.maximum(after // before, 1).prod(axis=1)
    joins = np.maximum(before // after, 1).prod(axis=1)
    summed, leftover = np.divmod(summands[tails], summands[heads])
    keeps_sums, reduces = (leftover == 0) & (summed == 1), (leftover == 0) & (summed > 1)
    block = itemsize * (-(-np.array(shape, dtype=np.int64) // np.maximum(before, after))).prod(1)
    kinds = {
        StepKind.SLICE: (keeps_sums & (how == _FINER), np.ones_like(splits)),
        StepKind.ALL_GATHER: (keeps_sums & (how == _COARSER), joins),
        StepKind.ALL_TO_ALL: (keeps_sums & (how == _FINER | _COARSER) & (splits == joins), joins),
        StepKind.REDUCE_SCATTER: (reduces & (how == _FINER) & (splits == summed), summed),
        StepKind.ALL_REDUCE: (reduces & (how == 0), summed),
    }
    rows = []
    for kind, (chosen, members) in kinds.items():
        sizes = traffic(kind, block[chosen] * kind.in_groups, members[chosen])
        code = np.full(chosen.sum(), _KINDS.index(kind))
        rows.append(np.column_stack((tails[chosen], heads[chosen], code, members[chosen], *sizes)))
    return np.concatenate(rows)


def _changes(size: int, column: Ints) -> NDArray[np.uint8]:
    """How one dim changes between each pair of counts. Uneven tiles may fail to nest."""
    counts, numbers = np.unique(column, return_inverse=True)
    coarse, fine = counts[:, None], counts[None, :]
    aligned = -(-size // coarse) == fine // coarse * -(-size // fine)
    nests = (fine % coarse == 0) & (aligned | (coarse == 1))
    table = np.select([coarse == fine, nests, nests.T], [0, _FINER, _COARSER], _UNRELATED)
    return table.astype(np.uint8)[numbers][:, numbers]
