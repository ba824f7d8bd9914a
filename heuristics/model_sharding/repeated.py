"""A sharding problem whose many nodes and edges share a few tables, as repeated layers do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Floats, Ints
from shardplan.model.sharding.memory import Timeline
from shardplan.model.sharding.problem import FORBIDDEN, ShardingProblem
from shardplan.model.sharding.ragged import offsets


class OptionCosts(NamedTuple):
    """The cost and the usage of each option of a node."""

    costs: Floats
    usages: Ints


@dataclass(frozen=True, eq=False)
class RepeatedProblem:
    """A `ShardingProblem` with real costs, which are infinite where a choice is forbidden.

    Attributes
    ----------
    node_rows, edge_tables
        The position in `cost_rows` for each node, and in `tables` for each edge.
    """

    cost_rows: Sequence[OptionCosts] = field(repr=False)
    node_rows: Ints
    intervals: Ints
    tables: Sequence[Floats] = field(repr=False)
    edge_tables: Ints
    edges: Ints
    limit: int | None

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.intervals)

    @cached_property
    def sizes(self) -> Ints:
        """The number of options of each node."""
        return np.array([len(cost_row.costs) for cost_row in self.cost_rows], np.int64)[
            self.node_rows
        ]

    @cached_property
    def ceiling(self) -> float:
        """No plan costs more than this."""

        def dearest(rows: Sequence[Floats]) -> Floats:
            return np.array([row.max(where=row < np.inf, initial=0) for row in rows])

        nodes = dearest([cost_row.costs for cost_row in self.cost_rows])[self.node_rows]
        return float(nodes.sum() + dearest(self.tables)[self.edge_tables].sum())

    def cost(self, choice: Ints) -> float:
        tails, heads = self.edges.T
        entries = choice[tails] * self.sizes[heads] + choice[heads]
        nodes = self._costs.pick(self.node_rows, choice)
        return float(nodes.sum() + self._entries.pick(self.edge_tables, entries).sum())

    def profile(self, choice: Ints) -> Ints:
        """The live usage at each moment of the timeline."""
        return self.timeline.profile(self._usages.pick(self.node_rows, choice).astype(np.int64))

    def fits(self, choice: Ints) -> bool:
        within = self.limit is None or self.profile(choice).max(initial=0) <= self.limit
        return bool(within) and self.cost(choice) < np.inf

    def unrolled(self, tick: float) -> ShardingProblem:
        """The same problem with every table written out, and costs rounded down to whole ticks."""

        def in_ticks(rows: Sequence[Floats], uses: Ints) -> Ints:
            whole = [
                np.where(row < np.inf, np.minimum(row / tick, FORBIDDEN / 2), FORBIDDEN)
                .astype(np.int64)
                .ravel()
                for row in rows
            ]
            return np.concatenate([np.empty(0, np.int64), *(whole[use] for use in uses)])

        return ShardingProblem(
            offsets(self.sizes),
            in_ticks([cost_row.costs for cost_row in self.cost_rows], self.node_rows),
            np.concatenate([self.cost_rows[cost_row].usages for cost_row in self.node_rows]),
            self.intervals,
            self.edges,
            in_ticks(self.tables, self.edge_tables),
            self.limit,
        )

    @cached_property
    def _costs(self) -> "_Pool":
        return _Pool([cost_row.costs for cost_row in self.cost_rows])

    @cached_property
    def _usages(self) -> "_Pool":
        return _Pool([cost_row.usages for cost_row in self.cost_rows])

    @cached_property
    def _entries(self) -> "_Pool":
        return _Pool(self.tables)


class _Pool:
    """Arrays stored end to end, so that one entry of each of many is picked at once."""

    def __init__(self, rows: Sequence[Floats | Ints]) -> None:
        self._starts = offsets(np.array([row.size for row in rows], np.int64))
        self._flat = np.concatenate([np.empty(0), *(row.ravel() for row in rows)])

    def pick(self, rows: Ints, entries: Ints) -> Floats:
        return np.take(self._flat, self._starts[rows] + entries)
