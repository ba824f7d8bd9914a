"""Variable elimination (Bertele and Brioschi, 1972), doing the work of repeated layers once.

A node with two neighbours or fewer is removed exactly, which takes a transformer layer apart. When
none is left, a node that many others read, such as the attention mask, is cut: each neighbour gets
a copy of its own. That can only lower the minimum, so the result is always a lower bound.
"""

import heapq
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardplan.heuristics.model_sharding.repeated import RepeatedProblem
from shardplan.model.arrays import Floats, Ints

FREE = -1


class _Removal(NamedTuple):
    """A node's own costs and its neighbours' tables, as positions among the computed arrays."""

    node: int
    node_costs: int
    neighbours: tuple[int, ...]
    tables: tuple[int, ...]


class Folding:
    """The removals as a list of array operations, in which equal ones appear once.

    Nodes with equal `classes` must share a cost row, and get the same price. `fixed` gives the
    option that each node must take, or FREE.
    """

    def __init__(
        self, problem: RepeatedProblem, order: Sequence[int], classes: Ints, fixed: Ints
    ) -> None:
        self._problem, self._fixed = problem, fixed
        classes = classes * (problem.sizes.max() + 1) + fixed
        _, self._examples, node_costs = np.unique(classes, return_index=True, return_inverse=True)
        self._num_given = len(self._examples) + len(problem.tables)
        self._operations: dict[tuple[Any, ...], int] = {}
        self._node_costs: list[int] = node_costs.tolist()
        self._tables: list[dict[int, int]] = [{} for _ in self._node_costs]
        for ends, table in zip(problem.edges.tolist(), problem.edge_tables.tolist(), strict=True):
            self._join(*ends, table=len(self._examples) + table)
        self._removals = [self._remove(node) for node in order]

    @property
    def cut_nodes(self) -> list[int]:
        return [removal.node for removal in self._removals if len(removal.neighbours) > 2]

    def solve(self, prices: Floats) -> tuple[float, Ints]:
        """A bound on the cost plus each node's usage at its price, and a choice to match.

        The choice meets the bound unless the copies of a node that was cut disagree.
        """
        arrays = [self._priced(node, prices[node]) for node in self._examples]
        arrays += self._problem.tables
        for function, *operands in self._operations:
            arrays.append(function(*(arrays[operand] for operand in operands)))
        bound = sum(arrays[last.node_costs].min() for last in self._removals if not last.neighbours)
        return float(bound), self._read_back(arrays)

    def _priced(self, node: int, price: float) -> Floats:
        costs, usages = self._problem.cost_rows[self._problem.node_rows[node]]
        allowed = (self._fixed[node] == FREE) | (self._fixed[node] == np.arange(len(costs)))
        return np.where(allowed, costs + price * usages, np.inf)

    def _remove(self, node: int) -> _Removal:
        node_costs, neighbours = self._node_costs[node], tuple(self._tables[node])
        tables = tuple(self._tables[neighbour].pop(node) for neighbour in neighbours)
        if len(neighbours) == 2:
            self._join(*neighbours, table=self._apply(_through, node_costs, *tables))
        else:
            share = (
                self._apply(_share(len(neighbours)), node_costs)
                if len(neighbours) > 1
                else node_costs
            )
            for neighbour, table in zip(neighbours, tables, strict=True):
                least = self._apply(_least, share, table)
                self._node_costs[neighbour] = self._apply(
                    np.add, self._node_costs[neighbour], least
                )
        return _Removal(node, node_costs, neighbours, tables)

    def _join(self, *ends: int, table: int) -> None:
        first, second = ends
        if second in self._tables[first]:
            table = self._apply(np.add, self._tables[first][second], table)
        self._tables[first][second] = table
        self._tables[second][first] = self._apply(np.transpose, table)

    def _apply(self, function: Callable[..., Floats], *operands: int) -> int:
        position = self._num_given + len(self._operations)
        return self._operations.setdefault((function, *operands), position)

    def _read_back(self, arrays: Sequence[Floats]) -> Ints:
        choice = [0] * len(self._node_costs)
        known: dict[Hashable, int] = {}
        for node, node_costs, neighbours, tables in reversed(self._removals):
            picks = [choice[neighbour] for neighbour in neighbours]
            if (key := (node_costs, tables, *picks)) not in known:
                rows = (arrays[table][pick] for table, pick in zip(tables, picks, strict=True))
                known[key] = int(sum(rows, arrays[node_costs]).argmin())
            choice[node] = known[key]
        return np.array(choice, np.int64)


def removal_order(problem: RepeatedProblem) -> Iterator[int]:
    """Nodes with the most options go first, and like nodes together so that layers stay alike."""
    neighbours: list[set[int]] = [set() for _ in problem.node_rows]
    for first, second in problem.edges.tolist():
        neighbours[first].add(second)
        neighbours[second].add(first)
    cost_rows = problem.node_rows.tolist()
    ranks = [
        (-len(problem.cost_rows[cost_row].costs), cost_row, node)
        for node, cost_row in enumerate(cost_rows)
    ]
    largest = [int(cost_row.usages.max()) for cost_row in problem.cost_rows]
    ready = sorted(rank for rank in ranks if len(neighbours[rank[-1]]) <= 2)
    waiting = {node for node, adjacent in enumerate(neighbours) if len(adjacent) > 2}
    while ready or waiting:
        if ready:
            node = heapq.heappop(ready)[-1]
        else:  # Little is lost by cutting a small tensor with many readers.
            node = min(waiting, key=lambda hub: largest[cost_rows[hub]] / len(neighbours[hub]))
            waiting.remove(node)
        yield node
        for neighbour in (around := neighbours[node]):
            neighbours[neighbour].remove(node)
            if len(around) == 2:
                neighbours[neighbour] |= around - {neighbour}
            if neighbour in waiting and len(neighbours[neighbour]) <= 2:
                waiting.remove(neighbour)
                heapq.heappush(ready, ranks[neighbour])


def _least(node_costs: Floats, table: Floats) -> Floats:
    least: Floats = (table + node_costs).min(axis=1)
    return least


def _through(node_costs: Floats, first: Floats, second: Floats) -> Floats:
    least: Floats = ((first + node_costs)[:, None, :] + second).min(axis=2)
    return least


def _share(count: int) -> Callable[[Floats], Floats]:
    return lambda node_costs: node_costs / count
