"""The sharding problem: one strategy per node, priced on nodes and edges, under a memory limit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import cast

import numpy as np

from shardplan.model.arrays import Ints, Mask
from shardplan.model.errors import InputError
from shardplan.model.sharding.memory import Timeline
from shardplan.model.sharding.ragged import offsets

FORBIDDEN = 10**18
"""A node or edge cost of this or more rules the choice out."""

Choice = tuple[int, ...]
"""A plan: the index of each node's strategy."""

Row = Sequence[float] | Ints

_NUMBERS = (int, float, np.integer, np.floating)


@dataclass(frozen=True, eq=False)
class ShardingProblem:
    """A problem in flat int64 arrays. `from_rows` builds one from nested lists, and checks it.

    Attributes
    ----------
    starts
        Node `v` owns the entries `starts[v]:starts[v + 1]` of `costs` and `usages`.
    intervals
        A row `(start, stop)` per node, whose usage counts while `start <= time < stop`.
    edges
        A row `(u, v)` per edge. Parallel edges add up.
    edge_costs
        Each edge's table in turn, with a row per strategy of `u` and a column per strategy of `v`.
    limit
        The most that the live usages may total at any time.
    in_file
        Whether an input file holds all this but the limit, so that a plan file need not.
    """

    starts: Ints = field(repr=False)
    costs: Ints = field(repr=False)
    usages: Ints = field(repr=False)
    intervals: Ints = field(repr=False)
    edges: Ints = field(repr=False)
    edge_costs: Ints = field(repr=False)
    limit: int | None = None
    name: str = ""
    in_file: bool = False

    @classmethod
    def from_rows(
        cls,
        costs: Sequence[Row],
        usages: Sequence[Row],
        intervals: Sequence[Row],
        edges: Sequence[Row] = (),
        edge_costs: Sequence[Row] = (),
        limit: int | None = None,
        name: str = "",
    ) -> "ShardingProblem":
        """Takes a row per node or edge. Edge tables are flat and row-major."""
        sizes = np.array([len(row) for row in costs], np.int64)
        if not len(sizes):
            raise InputError("the problem has no nodes")
        if not sizes.all():
            raise InputError(f"node {sizes.argmin()} has no strategy")
        ends = _flatten("edges", edges, np.full(len(edges), 2)).reshape(-1, 2)
        dangling = np.argwhere(ends >= len(sizes))
        if dangling.size:
            edge, side = dangling[0]
            raise InputError(f"edge {edge} names node {ends[edge, side]}, which does not exist")
        problem = cls(
            offsets(sizes),
            _flatten("node costs", costs, sizes, cap=FORBIDDEN),
            _flatten("usages", usages, sizes),
            _flatten("intervals", intervals, np.full(len(sizes), 2)).reshape(-1, 2),
            ends,
            _flatten("edge costs", edge_costs, sizes[ends].prod(axis=1), cap=FORBIDDEN),
            limit,
            name,
        )
        if limit is not None and not 0 <= limit < 2**63:
            raise InputError(f"the usage limit must lie between 0 and 2^63 - 1, not {limit}")
        if sum(np.maximum.reduceat(problem.usages, problem.starts[:-1]).tolist()) >= 2**63:
            raise InputError("the nodes' largest usages must total less than 2^63")
        return problem

    @property
    def num_nodes(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def sizes(self) -> Ints:
        """The number of strategies of each node."""
        return np.diff(self.starts)

    @cached_property
    def table_starts(self) -> Ints:
        """Edge `e` owns the entries `table_starts[e]:table_starts[e + 1]` of `edge_costs`."""
        return offsets(self.sizes[self.edges].prod(axis=1))

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.intervals)

    @property
    def allowed(self) -> Mask:
        """Which strategies their own cost does not forbid."""
        return self.costs < FORBIDDEN


def _flatten(what: str, rows: Sequence[Row], lengths: Ints, cap: float = np.inf) -> Ints:
    """Checks the rows and joins them. Entries above `cap` all mean the same, and may be huge."""
    if len(rows) != len(lengths):
        raise InputError(f"{what}: expected {len(lengths)} rows, not {len(rows)}")
    wrong = np.flatnonzero(np.array([len(row) for row in rows]) != lengths)
    if wrong.size:
        number = wrong[0]
        raise InputError(
            f"{what}: row {number} should have {lengths[number]} entries, not {len(rows[number])}"
        )
    entries = list(chain.from_iterable(rows))
    flat = np.array(entries)
    if flat.dtype == np.int64 and flat.min(initial=0) >= 0:
        return flat
    for number, row in enumerate(rows):
        for entry in cast(Sequence[float], row):
            capped = min(entry, cap) if isinstance(entry, _NUMBERS) else -1
            if not 0 <= capped < 2**63 or capped % 1:
                raise InputError(
                    f"{what}: row {number} has {entry!r:.40}, not a whole number from 0 to 2^63 - 1"
                )
    return np.array([int(min(entry, cap)) for entry in entries], np.int64)
