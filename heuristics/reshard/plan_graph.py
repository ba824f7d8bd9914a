"""The finite space of plans that `optimal` and `infeasible` refer to, as a graph built on demand.

A plan runs collectives on the source's devices. It may then make one transfer, a permute or a
send, to the target or to a finer tiling of it, which all-gathers complete.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from shardplan.heuristics.reshard import make_steps
from shardplan.heuristics.reshard.baselines import BASELINES
from shardplan.heuristics.reshard.factors import Factors, Form, Tiling, groups_along
from shardplan.heuristics.reshard.layout_space import Side
from shardplan.heuristics.reshard.tile_counts import Move
from shardplan.model.layouts.layout import Ints, Layout
from shardplan.model.layouts.pieces import holdings
from shardplan.model.reshard.bounds import Floor
from shardplan.model.reshard.evaluate import faults, peak_memory, step_costs, tile_bytes, total_cost
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import Step, StepKind, Steps
from shardplan.model.result import Limits


class Stage(Enum):
    """How a tiling was reached, which decides what may follow."""

    SOURCE = auto()
    REDUCED = auto()
    SLICED = auto()
    MOVED = auto()
    LANDED = auto()


class Node(NamedTuple):
    """A tiling, or with None the source or the target just as the problem gives it."""

    stage: Stage
    tiling: Tiling | None = None


START, GOAL = Node(Stage.SOURCE), Node(Stage.LANDED)

_STAGES = {
    StepKind.SLICE: Stage.SLICED,
    StepKind.REDUCE_SCATTER: Stage.REDUCED,
    StepKind.ALL_REDUCE: Stage.REDUCED,
}


class Edge(NamedTuple):
    """Some steps, their cost, and the memory that they need and have on the tightest device."""

    tail: Node
    head: Node
    cost: float
    need: int
    room: int
    steps: Callable[[], Steps]

    @property
    def fits(self) -> bool:
        return self.need <= self.room


class Lead(NamedTuple):
    """Edges that have not been priced yet. No way to the goal through them costs under `least`."""

    least: float
    edges: Callable[[], Iterable[Edge]]


class Space:
    """The near side has the tilings before the transfer, and the far side the landings after it."""

    def __init__(self, problem: ReshardProblem, with_baselines: bool = True) -> None:
        self.problem, self._with_baselines = problem, with_baselines
        self._floor = Floor(problem)
        self._near, self._far = Side(problem, problem.source), Side(problem, problem.target)
        self._landings = self._far.refinements() if problem.target.summands == 1 else {}
        self._wanted = holdings(problem.target, problem.shape, len(problem.cluster))
        self._tiling_floor = cache(lambda side, t: self._floor.cost(side.holdings(t), self._wanted))

        # Distances between forms, from the goal backwards, with every transfer taken as free.
        arrived = {self._far.tiling.form: 0.0} if self._far.tiling else {}
        self._after_landing = self._far.distances(arrived, StepKind.ALL_GATHER)
        exits = {form: self._after_landing[form] for form in self._landings if self._may_permute}
        exits |= arrived if self._near.goal else {}
        self._by_collectives = self._by_any_means = self._near.distances(exits, *StepKind)
        if not problem.collectives_only and problem.source.summands > 1:
            exits |= {form: 0 for form in self._near.forms.forms if form[-1] == 1}
            self._by_any_means = self._near.distances(exits, *StepKind)

    def estimate(self, node: Node) -> float:
        """A lower bound on the cost from a node to the goal."""
        if node.tiling is None:
            return self._floor.cost(self._holdings(node), self._wanted)
        rest = self._distances(node.stage, node.tiling.form)[node.tiling.form]
        return max(rest, self._tiling_floor(self._side(node), node.tiling))

    def leads(self, node: Node, detours: bool = True) -> Iterator[Lead]:
        """What may follow a node. A detour is a collective between the sums and the transfer."""
        if node == START and self._with_baselines:
            yield Lead(0, self._baselines)
        tiling = node.tiling or self._near.tiling
        if tiling and (detours or tiling.pending or node.stage is Stage.LANDED):
            yield from self._collectives(node, tiling)
        pending = tiling.pending if tiling else self.problem.source.summands > 1
        if node.stage is not Stage.LANDED and not pending:
            yield from self._transfers(node, tiling)

    def _collectives(self, node: Node, tiling: Tiling) -> Iterator[Lead]:
        side, landed = self._side(node), node.stage is Stage.LANDED
        for move in side.forms.moves(tiling.form):
            stage = Stage.LANDED if landed else _STAGES.get(move.kind, Stage.MOVED)
            slices_again = stage is node.stage is Stage.SLICED
            if not slices_again and (move.kind is StepKind.ALL_GATHER or not landed):
                rest = self._distances(stage, move.form)[move.form]
                edges = partial(self._factor, node, tiling, move, stage)
                yield Lead(side.least_cost(move) + rest, edges)

    def _factor(self, node: Node, tiling: Tiling, move: Move, stage: Stage) -> Iterator[Edge]:
        side = self._side(node)
        for after, factors in side.factoring.outcomes(tiling, move.kind, move.form).items():
            head = GOAL if after == side.goal else Node(stage, after)
            steps = partial(self._collective_steps, node, head, move.kind, factors)
            yield Edge(node, head, side.cost(move, factors), move.memory, side.room, steps)

    def _collective_steps(self, tail: Node, head: Node, kind: StepKind, factors: Factors) -> Steps:
        groups = groups_along(factors, self._side(tail).devices)
        before, after = self._layout(tail), self._layout(head)
        return (make_steps.collective(self.problem, kind, before, after, groups),)

    def _transfers(self, node: Node, tiling: Tiling | None) -> Iterator[Lead]:
        held = self._holdings(node)

        def lead(head: Node, make: Callable[..., Step | None]) -> Lead:
            least = self._floor.cost(held, self._holdings(head)) + self.estimate(head)
            return Lead(least, partial(self._transfer, node, head, make))

        if tiling and tiling.form in self._landings and self._may_permute:
            yield lead(self._landed(self._landings[tiling.form]), make_steps.permute)
        if node.stage in (Stage.SOURCE, Stage.REDUCED) and not self.problem.collectives_only:
            yield lead(GOAL, make_steps.chunked_transfer)
            target, *finer = self._landings or [()]
            for form in finer:
                if sum(map(operator.ne, form, target)) == 1:
                    yield lead(self._landed(self._landings[form]), make_steps.chunked_transfer)

    def _transfer(self, tail: Node, head: Node, make: Callable[..., Step | None]) -> Iterator[Edge]:
        if step := make(self.problem, self._layout(tail), self._layout(head)):
            yield self._edge(tail, head, (step,))

    def _baselines(self) -> Iterator[Edge]:
        for baseline in BASELINES.values():
            steps = baseline(self.problem, Limits())
            if steps is not None and not any(faults(self.problem, steps)):
                yield self._edge(START, GOAL, steps)

    def _edge(self, tail: Node, head: Node, steps: Steps) -> Edge:
        problem = self.problem
        costs = step_costs(problem, steps, self._layout(tail))
        memory = peak_memory(problem, costs)
        tightest = (memory - problem.capacities).argmax()
        need, room = int(memory[tightest]), int(problem.capacities[tightest])
        return Edge(tail, head, total_cost(problem, costs), need, room, lambda: steps)

    @cached_property
    def _may_permute(self) -> bool:
        """Whether the source has a sender for each device that joins."""
        sizes = tile_bytes(self.problem, self.problem.target)
        sizes[list(self._near.devices)] = 0
        return int(np.count_nonzero(sizes)) <= len(self._near.devices)

    def _distances(self, stage: Stage, form: Form) -> dict[Form, float]:
        if stage is Stage.LANDED:
            return self._after_landing
        may_send = stage is Stage.REDUCED or form[-1] > 1
        return self._by_any_means if may_send else self._by_collectives

    def _landed(self, tiling: Tiling) -> Node:
        return GOAL if tiling == self._far.tiling else Node(Stage.LANDED, tiling)

    def _side(self, node: Node) -> Side:
        return self._far if node.stage is Stage.LANDED else self._near

    def _layout(self, node: Node) -> Layout:
        if node.tiling:
            return self._side(node).layout(node.tiling)
        return self.problem.target if node == GOAL else self.problem.source

    def _holdings(self, node: Node) -> Ints:
        if node.tiling:
            return self._side(node).holdings(node.tiling)
        return holdings(self._layout(node), self.problem.shape, len(self.problem.cluster))
