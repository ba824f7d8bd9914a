"""The form in which the methods see a problem: nodes gathered into variables that move as one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardplan.heuristics.sharding.grouping import Grouping
from shardplan.model.arrays import Floats, Ints, Mask
from shardplan.model.sharding.problem import FORBIDDEN, Choice, ShardingProblem
from shardplan.model.sharding.ragged import argmin, cells, least, offsets, owners, spans, totals


@dataclass(frozen=True, eq=False)
class CostNetwork:
    """Variables with a cost per value, and edges with a table of costs. Infinity forbids.

    *Values* are counted through all variables, and a *label* is a value's position in its own.
    Costs are floats: they guide the search and give bounds, but only the evaluator prices plans.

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
    def of(cls, problem: ShardingProblem) -> "CostNetwork":
        """One variable per node."""
        alone = Grouping(np.arange(problem.num_nodes), problem.sizes, np.arange(len(problem.costs)))
        costs, tables = (
            np.where(figures < FORBIDDEN, figures, np.inf)
            for figures in (problem.costs, problem.edge_costs)
        )
        return cls(problem, alone, costs, problem.edges, tables).contracted(alone)

    @property
    def sizes(self) -> Ints:
        """The number of values of each variable."""
        return self.members.sizes

    @cached_property
    def starts(self) -> Ints:
        return offsets(self.sizes)

    @cached_property
    def variables(self) -> Ints:
        """The variable of each value."""
        return owners(self.starts)

    @cached_property
    def member_values(self) -> Ints:
        return self.members.values()

    @cached_property
    def table_starts(self) -> Ints:
        return offsets(self.sizes[self.edges].prod(axis=1))

    def table(self, edge: int) -> Floats:
        entries = self.tables[self.table_starts[edge] : self.table_starts[edge + 1]]
        return entries.reshape(self.sizes[self.edges[edge, 0]], -1)

    def choice(self, labels: Ints) -> Choice:
        strategies = self.members.entries[self.members.places(labels)] - self.problem.starts[:-1]
        return tuple(strategies.tolist())

    def labels(self, choice: Choice) -> Ints:
        """The labels that agree with `choice` on the most nodes."""
        chosen = np.repeat(self.problem.starts[:-1] + choice, self.members.lengths)
        agreeing = self.member_values[self.members.entries == chosen]
        return argmin(self.starts, -np.bincount(agreeing, minlength=len(self.costs)))

    def cost(self, labels: Ints) -> float:
        value_costs = self.costs[self.starts[:-1] + labels]
        return float(self.constant + value_costs.sum() + self.edge_costs(labels).sum())

    def dearest(self) -> float:
        """A cost that no plan exceeds."""
        ragged = (self.starts, self.costs), (self.table_starts, self.tables)
        tops = (np.maximum.reduceat(np.nan_to_num(f, posinf=0), s[:-1]) for s, f in ragged)
        return self.constant + sum(float(top.sum()) for top in tops)

    def edge_costs(self, labels: Ints) -> Floats:
        tails, heads = self.edges.T
        entries: Ints = self.table_starts[:-1] + labels[tails] * self.sizes[heads] + labels[heads]
        return self.tables[entries]

    def restricted(self, keep: Mask) -> "CostNetwork":
        """The network with only these values, among them at least one of each variable."""
        sizes = np.bincount(self.variables[keep], minlength=len(self.sizes))
        return self.contracted(Grouping(np.arange(len(sizes)), sizes, np.flatnonzero(keep)))

    def contracted(self, grouping: Grouping) -> "CostNetwork":
        """The network whose variables are groups of these. It has no loops or parallel edges."""
        costs, members = self._group_costs(grouping), self.members.then(grouping)
        edges, tables = self._group_tables(grouping)
        return CostNetwork(self.problem, members, costs, edges, tables, self.constant)._normalised()

    def _group_costs(self, grouping: Grouping) -> Floats:
        """What each value of each group pays for its variables and for the edges among them."""
        starts, pairs = offsets(grouping.sizes), grouping.groups[self.edges]
        costs = totals(grouping.values(), self.costs[grouping.entries], starts[-1])
        inner = np.flatnonzero(pairs[:, 0] == pairs[:, 1])
        tail, head = (self._reach(grouping, inner, np.full_like(inner, end)) for end in (0, 1))
        groups = pairs[inner, 0]
        np.add.at(costs, spans(starts[groups], grouping.sizes[groups]), self.tables[tail + head])
        return costs

    def _group_tables(self, grouping: Grouping) -> tuple[Ints, Floats]:
        """An edge from the lower to the higher of each pair of joined groups, and its table."""
        pairs, count = grouping.groups[self.edges], len(grouping.sizes)
        outer = np.flatnonzero(pairs[:, 0] != pairs[:, 1])
        lower, pairs = pairs[outer].argmin(axis=1), np.sort(pairs[outer])
        heights, widths = grouping.sizes[pairs].T
        rows, columns = cells(heights, widths)
        sources = self._reach(grouping, outer, lower)[rows]
        sources += self._reach(grouping, outer, 1 - lower)[columns]
        _, firsts, merged = np.unique(pairs @ (count, 1), return_index=True, return_inverse=True)
        starts = offsets((heights * widths)[firsts])
        targets = spans(starts[merged], heights * widths)
        return pairs[firsts], totals(targets, self.tables[sources], starts[-1])

    def _reach(self, grouping: Grouping, edges: Ints, ends: Ints) -> Ints:
        """Per edge and value of the group at one end, that end's part of an index into `tables`."""
        variables = self.edges[edges, ends]
        lengths = grouping.lengths[variables]
        labels: Ints = grouping.rows(variables) - np.repeat(self.starts[variables], lengths)
        origins = np.where(ends, 0, self.table_starts[edges])
        strides = np.where(ends, 1, self.sizes[self.edges[edges, 1]])
        reach: Ints = np.repeat(origins, lengths) + labels * np.repeat(strides, lengths)
        return reach

    def _normalised(self) -> "CostNetwork":
        """Moves each row's and column's least cost to its value, and drops edges left empty."""
        costs, tables = self.costs.copy(), self.tables
        heights, widths = self.sizes[self.edges].T
        for ends, lines in zip(self.edges.T, cells(heights, widths), strict=True):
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
