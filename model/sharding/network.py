"""The form in which the methods see a problem: nodes gathered into variables that move as one."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.model.sharding.problem import FORBIDDEN, Choice, ShardingProblem
from shardplan.model.sharding.ragged import (
    Floats,
    Ints,
    Mask,
    argmin,
    least,
    offsets,
    owners,
    spans,
    totals,
)


class Grouping(NamedTuple):
    """How items follow groups: whichever value its group takes, an item has one entry to match.

    Attributes
    ----------
    groups
        The group of each item.
    sizes
        The number of values of each group.
    entries
        A row per item: its entry for each value of its group.
    """

    groups: Ints
    sizes: Ints
    entries: Ints

    @property
    def lengths(self) -> Ints:
        return self.sizes[self.groups]

    def values(self) -> Ints:
        """The value that each of `entries` stands for, counted through all groups."""
        return spans(offsets(self.sizes)[self.groups], self.lengths)

    def expand(self, labels: Ints) -> Ints:
        """Each item's entry, given each group's label."""
        return self.entries[offsets(self.lengths)[:-1] + labels[self.groups]]

    def then(self, outer: "Grouping") -> "Grouping":
        """The items' grouping once their groups are grouped in turn."""
        lengths = outer.lengths[self.groups]
        values = outer.entries[spans(offsets(outer.lengths)[self.groups], lengths)]
        shifts = offsets(self.lengths)[:-1] - offsets(self.sizes)[self.groups]
        entries = self.entries[values + np.repeat(shifts, lengths)]
        return Grouping(outer.groups[self.groups], outer.sizes, entries)


@dataclass(frozen=True, eq=False)
class Network:
    """Variables with a cost per value, and a table of costs per edge. Infinity forbids.

    Values are counted through all variables, and a *label* is a value's position in its variable.
    Costs are floats, so they guide the search and give bounds, but only the evaluator prices plans.

    Attributes
    ----------
    members
        The strategy that each node of `problem` takes for each value of its variable.
    constant
        What every plan pays besides.
    """

    problem: ShardingProblem
    members: Grouping
    costs: Floats
    edges: Ints
    tables: Floats
    constant: float = 0.0

    @classmethod
    def of(cls, problem: ShardingProblem) -> "Network":
        """One variable per node."""
        members = Grouping(
            np.arange(problem.num_nodes), problem.sizes, np.arange(len(problem.costs))
        )
        costs, tables = (
            np.where(figures < FORBIDDEN, figures, np.inf)
            for figures in (problem.costs, problem.edge_costs)
        )
        return cls(problem, members, costs, problem.edges, tables).contracted(members)

    @property
    def sizes(self) -> Ints:
        return self.members.sizes

    @cached_property
    def starts(self) -> Ints:
        return offsets(self.sizes)

    @cached_property
    def variables(self) -> Ints:
        """The variable of each value."""
        return owners(self.starts)

    @cached_property
    def table_starts(self) -> Ints:
        return offsets(self.sizes[self.edges].prod(axis=1))

    def choice(self, labels: Ints) -> Choice:
        return tuple((self.members.expand(labels) - self.problem.starts[:-1]).tolist())

    def labels(self, choice: Choice) -> Ints:
        """The labels that agree with `choice` on the most nodes."""
        chosen = np.repeat(self.problem.starts[:-1] + choice, self.members.lengths)
        agreeing = self.member_values[self.members.entries == chosen]
        return argmin(self.starts, -np.bincount(agreeing, minlength=len(self.costs)))

    def cost(self, labels: Ints) -> float:
        own = self.costs[self.starts[:-1] + labels]
        return float(self.constant + own.sum() + self.edge_costs(labels).sum())

    def edge_costs(self, labels: Ints) -> Floats:
        tails, heads = self.edges.T
        rows = self.table_starts[:-1] + labels[tails] * self.sizes[heads]
        return self.tables[rows + labels[heads]]

    def table(self, edge: int) -> Floats:
        entries = self.tables[self.table_starts[edge] : self.table_starts[edge + 1]]
        return entries.reshape(self.sizes[self.edges[edge]])

    @cached_property
    def member_values(self) -> Ints:
        return self.members.values()

    def restricted(self, keep: Mask) -> "Network":
        """The network with only these values, among them at least one of each variable."""
        sizes = np.bincount(self.variables[keep], minlength=len(self.sizes))
        return self.contracted(Grouping(np.arange(len(sizes)), sizes, np.flatnonzero(keep)))

    def contracted(self, grouping: Grouping) -> "Network":
        """The network whose variables are groups of these, with one edge per pair at most."""
        sizes, starts = grouping.sizes, offsets(grouping.sizes)
        firsts, lengths = offsets(grouping.lengths), grouping.lengths
        labels = grouping.entries - np.repeat(self.starts[:-1], lengths)
        costs = totals(grouping.values(), self.costs[grouping.entries], starts[-1])

        # Each edge is read from its end in the lower group.
        flip = grouping.groups[self.edges[:, 0]] > grouping.groups[self.edges[:, 1]]
        ends = np.where(flip[:, None], self.edges[:, ::-1], self.edges)
        widths = self.sizes[self.edges[:, 1]]
        steps = np.where(flip, 1, widths), np.where(flip, widths, 1)
        pairs = grouping.groups[ends]

        def along(side: int, edges: Ints) -> Ints:
            """How far each value of this end's group moves into each edge's table."""
            variables = ends[edges, side]
            own = labels[spans(firsts[variables], lengths[variables])]
            return own * np.repeat(steps[side][edges], lengths[variables])

        inner = np.flatnonzero(pairs[:, 0] == pairs[:, 1])
        heights = sizes[pairs[inner, 0]]
        diagonals = np.repeat(self.table_starts[inner], heights) + along(0, inner) + along(1, inner)
        np.add.at(costs, spans(starts[pairs[inner, 0]], heights), self.tables[diagonals])

        outer = np.flatnonzero(pairs[:, 0] != pairs[:, 1])
        heights, widths = sizes[pairs[outer]].T
        row_widths = np.repeat(widths, heights)
        rows = np.repeat(self.table_starts[outer], heights) + along(0, outer)
        columns = along(1, outer)[spans(np.repeat(offsets(widths)[:-1], heights), row_widths)]
        keys, merged = np.unique(pairs[outer] @ (len(sizes), 1), return_inverse=True)
        edges = np.stack(np.divmod(keys, max(len(sizes), 1)), axis=1)
        table_starts = offsets(sizes[edges].prod(axis=1))
        tables = totals(
            spans(table_starts[merged], heights * widths),
            self.tables[np.repeat(rows, row_widths) + columns],
            table_starts[-1],
        )
        members = self.members.then(grouping)
        return Network(self.problem, members, costs, edges, tables, self.constant)._normalised()

    def _normalised(self) -> "Network":
        """Moves each row's and column's least cost to its value, and drops edges left empty."""
        costs, tables = self.costs.copy(), self.tables
        heights, widths = self.sizes[self.edges].T
        row_widths = np.repeat(widths, heights)
        rows = owners(offsets(row_widths))
        columns = spans(np.repeat(offsets(widths)[:-1], heights), row_widths)
        for ends, lines in zip(self.edges.T, (rows, columns), strict=True):
            values = spans(self.starts[ends], self.sizes[ends])
            floors = np.full(len(values), np.inf)
            np.minimum.at(floors, lines, tables)
            np.add.at(costs, values, floors)
            tables = tables - np.nan_to_num(floors, posinf=0)[lines]
        floors = np.nan_to_num(least(self.starts, costs), posinf=0)
        matters = np.maximum.reduceat(tables, self.table_starts[:-1]) > 0
        return replace(
            self,
            costs=costs - floors[self.variables],
            edges=self.edges[matters],
            tables=tables[np.repeat(matters, heights * widths)],
            constant=self.constant + float(floors.sum()),
        )
