"""The collectives between tile shapes, whichever factors make those shapes.

Bytes and memory depend only on forms, of which there are few. Distances between forms therefore
bound the search over tilings from below, and rule out what cannot fit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.heuristics.reshard.factors import Form, divisors
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Ints
from shardplan.model.reshard.steps import StepKind, traffic

_FINER, _COARSER, _UNRELATED = 1, 2, 4
_KINDS = tuple(StepKind)


class Move(NamedTuple):
    """A step to `form` in groups of `members`. The sizes are those of `Traffic`, in bytes."""

    kind: StepKind
    form: Form
    members: int
    buffer: int
    memory: int
    received: int


class Forms:
    """Every form of an array on some number of devices, and the moves between them."""

    def __init__(
        self, shape: Shape, itemsize: int, num_devices: int, ends: Sequence[Form], free_dims: int
    ) -> None:
        """Counts divide those of an end. In `free_dims` dims, they may also divide the size."""
        self.forms = _all_forms(shape, num_devices, ends, free_dims)
        self._numbers = {form: number for number, form in enumerate(self.forms)}
        table = np.array(self.forms, dtype=np.int64)
        rows = _all_moves(shape, itemsize, table[:, :-1], table[:, -1])
        # Large moves come first, so that one step wins a tie with several that add up to it.
        self._rows = rows[np.lexsort((-rows[:, -1], rows[:, 0]))]
        self._firsts = np.searchsorted(self._rows[:, 0], np.arange(len(table) + 1))
        self._listed: dict[Form, list[Move]] = {}

    def moves(self, form: Form) -> list[Move]:
        if form not in self._listed:
            number = self._numbers[form]
            self._listed[form] = self._as_moves(self._rows[slice(*self._firsts[number:][:2])])
        return self._listed[form]

    def distances(
        self, exits: Mapping[Form, float], weigh: Callable[[Move], float]
    ) -> dict[Form, float]:
        """By form, the least weight of the moves to an exit, plus that exit's own.

        A move's weight may depend on anything but its form.
        """
        tails, heads, kinds, members, buffers = self._rows.T[:5]
        sizes = np.unique(buffers, return_inverse=True)[1]
        keys = (sizes * (members.max(initial=0) + 1) + members) * len(_KINDS) + kinds
        _, examples, alike = np.unique(keys, return_index=True, return_inverse=True)
        weights = np.array([weigh(move) for move in self._as_moves(self._rows[examples])])[alike]
        known = np.array([exits.get(form, math.inf) for form in self.forms], dtype=np.float64)
        while True:
            shorter = known.copy()
            np.minimum.at(shorter, tails, weights + known[heads])
            if np.array_equal(shorter, known):
                return dict(zip(self.forms, known.tolist(), strict=True))
            known = shorter

    def _as_moves(self, rows: Ints) -> list[Move]:
        return [Move(_KINDS[kind], self.forms[to], *sizes) for _, to, kind, *sizes in rows.tolist()]


def _all_forms(shape: Shape, num_devices: int, ends: Sequence[Form], free_dims: int) -> list[Form]:
    def preference(dim: int) -> tuple[bool, int]:
        return all(end[dim] == 1 for end in ends), -shape[dim]

    free = sorted(range(len(shape)), key=preference)[:free_dims]
    forms: list[Form] = [()]
    for place in range(len(shape) + 1):
        wholes = [end[place] for end in ends] + ([shape[place]] if place in free else [])
        counts = [c for c in divisors(num_devices) if any(whole % c == 0 for whole in wholes)]
        forms = [(*f, c) for f in forms for c in counts if num_devices % (math.prod(f) * c) == 0]
    return forms


def _all_moves(shape: Shape, itemsize: int, counts: Ints, summands: Ints) -> Ints:
    """One row for each move: its two forms, its kind, and the figures of a `Move`."""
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
    """How one dim changes between each pair of forms. Uneven tiles may fail to nest."""
    counts, numbers = np.unique(column, return_inverse=True)
    coarse, fine = counts[:, None], counts[None, :]
    aligned = -(-size // coarse) == fine // coarse * -(-size // fine)
    nests = (fine % coarse == 0) & (aligned | (coarse == 1))
    table = np.select([coarse == fine, nests, nests.T], [0, _FINER, _COARSER], _UNRELATED)
    return table.astype(np.uint8)[numbers][:, numbers]
