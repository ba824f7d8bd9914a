"""The finite space of plans that `optimal` and `infeasible` refer to, as a graph built on demand.

A vertex is a layout, an edge is a step, and a plan is a path from `START` to `GOAL`:

    source --collectives--> ... --at most one transfer--> landing --all-gathers--> target

The collectives run on the source's devices, and may reach the target by themselves. The transfer is
a permute or a send. It leads to a *landing*: the target, or the target split more finely.

There are too many layouts to list, so the graph is seen at two levels. `factors.py` writes a layout
as factors of the device list, and `tile_counts.py` forgets the factors and keeps only the number of
tiles in each dim. That second graph is small, and its distances to the goal are lower bounds for
the first: a pattern database (Culberson and Schaeffer, 1998). `shortest_path.py` uses them to open
few vertices, and `factoring.py` turns a move between tile counts into real edges when it does.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from shardplan.heuristics.reshard import make_steps
from shardplan.heuristics.reshard.baselines import BASELINES
from shardplan.heuristics.reshard.factors import FactoredLayout, Factors, TileCounts, groups_along
from shardplan.heuristics.reshard.layout_space import LayoutSpace
from shardplan.heuristics.reshard.tile_counts import CountMove
from shardplan.model.arrays import Ints
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.pieces import holdings
from shardplan.model.reshard.bounds import TransferBound
from shardplan.model.reshard.evaluate import faults, peak_memory, step_costs, tile_bytes, total_cost
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import Step, StepKind, Steps
from shardplan.model.result import Limits


class Phase(Enum):
    """How a layout was reached, which decides what may follow.

    A send may follow only the source or a reduction, a slice never follows a slice, and only
    all-gathers follow a landing. `MOVED` is after any other collective.
    """

    SOURCE = auto()
    REDUCED = auto()
    SLICED = auto()
    MOVED = auto()
    LANDED = auto()


class Vertex(NamedTuple):
    """A layout, or with None the source or the target just as the problem gives it."""

    phase: Phase
    factored: FactoredLayout | None = None


START, GOAL = Vertex(Phase.SOURCE), Vertex(Phase.LANDED)

_PHASES = {
    StepKind.SLICE: Phase.SLICED,
    StepKind.REDUCE_SCATTER: Phase.REDUCED,
    StepKind.ALL_REDUCE: Phase.REDUCED,
}


class Edge(NamedTuple):
    """Some steps, their cost, and the memory that they need and have on the tightest device."""

    tail: Vertex
    head: Vertex
    cost: float
    need: int
    room: int
    steps: Callable[[], Steps]

    @property
    def fits(self) -> bool:
        return self.need <= self.room


class LazyEdges(NamedTuple):
    """Edges that have not been priced yet. No way to the goal through them costs under `least`."""

    least: float
    edges: Callable[[], Iterable[Edge]]


class PlanGraph:
    """The layouts before the transfer are in the source's space, and the rest in the target's."""

    def __init__(self, problem: ReshardProblem, with_baselines: bool = True) -> None:
        self.problem, self._with_baselines = problem, with_baselines
        self._transfer_bound = TransferBound(problem)
        self._source_space, self._target_space = (
            LayoutSpace(problem, problem.source),
            LayoutSpace(problem, problem.target),
        )
        self._landings = self._target_space.refinements() if problem.target.summands == 1 else {}
        self._wanted = holdings(problem.target, problem.shape, len(problem.cluster))
        self._bound_to_target = cache(
            lambda space, t: self._transfer_bound.cost(space.holdings(t), self._wanted)
        )

        # Distances between tile counts, from the goal backwards, with transfers taken as free.
        arrived = {self._target_space.factored.counts: 0.0} if self._target_space.factored else {}
        self._after_landing = self._target_space.distances(arrived, StepKind.ALL_GATHER)
        exits = {
            counts: self._after_landing[counts] for counts in self._landings if self._may_permute
        }
        exits |= arrived if self._source_space.goal else {}
        self._by_collectives = self._by_any_means = self._source_space.distances(exits, *StepKind)
        if not problem.collectives_only and problem.source.summands > 1:
            exits |= {
                counts: 0 for counts in self._source_space.count_graph.all_counts if counts[-1] == 1
            }
            self._by_any_means = self._source_space.distances(exits, *StepKind)

    def estimate(self, vertex: Vertex) -> float:
        """A lower bound on the cost from a vertex to the goal."""
        if vertex.factored is None:
            return self._transfer_bound.cost(self._holdings(vertex), self._wanted)
        rest = self._distances(vertex.phase, vertex.factored.counts)[vertex.factored.counts]
        return max(rest, self._bound_to_target(self._space_of(vertex), vertex.factored))

    def successors(self, vertex: Vertex, detours: Collection[StepKind]) -> Iterator[LazyEdges]:
        """What may follow a vertex. `detours` may come between the sums and the transfer."""
        if vertex == START and self._with_baselines:
            yield LazyEdges(0, self._baselines)
        factored = vertex.factored or self._source_space.factored
        if factored:
            unrestricted = factored.pending or vertex.phase is Phase.LANDED
            if kinds := tuple(StepKind) if unrestricted else detours:
                yield from self._collectives(vertex, factored, kinds)
        pending = factored.pending if factored else self.problem.source.summands > 1
        if vertex.phase is not Phase.LANDED and not pending:
            yield from self._transfers(vertex, factored)

    def _collectives(
        self, vertex: Vertex, factored: FactoredLayout, kinds: Collection[StepKind]
    ) -> Iterator[LazyEdges]:
        space, landed = self._space_of(vertex), vertex.phase is Phase.LANDED
        for move in space.count_graph.moves(factored.counts):
            phase = Phase.LANDED if landed else _PHASES.get(move.kind, Phase.MOVED)
            slices_again = phase is vertex.phase is Phase.SLICED
            allowed = move.kind is StepKind.ALL_GATHER if landed else move.kind in kinds
            if allowed and not slices_again:
                rest = self._distances(phase, move.counts)[move.counts]
                edges = partial(self._factor, vertex, factored, move, phase)
                yield LazyEdges(space.least_cost(move) + rest, edges)

    def _factor(
        self, vertex: Vertex, factored: FactoredLayout, move: CountMove, phase: Phase
    ) -> Iterator[Edge]:
        space = self._space_of(vertex)
        for after, factors in space.factoring.outcomes(factored, move.kind, move.counts).items():
            head = GOAL if after == space.goal else Vertex(phase, after)
            steps = partial(self._collective_steps, vertex, head, move.kind, factors)
            yield Edge(vertex, head, space.cost(move, factors), move.memory, space.room, steps)

    def _collective_steps(
        self, tail: Vertex, head: Vertex, kind: StepKind, factors: Factors
    ) -> Steps:
        groups = groups_along(factors, self._space_of(tail).devices)
        before, after = self._layout(tail), self._layout(head)
        return (make_steps.collective(self.problem, kind, before, after, groups),)

    def _transfers(self, vertex: Vertex, factored: FactoredLayout | None) -> Iterator[LazyEdges]:
        held = self._holdings(vertex)

        def lazy_transfer(head: Vertex, make: Callable[..., Step | None]) -> LazyEdges:
            least = self._transfer_bound.cost(held, self._holdings(head)) + self.estimate(head)
            return LazyEdges(least, partial(self._transfer, vertex, head, make))

        if factored and factored.counts in self._landings and self._may_permute:
            yield lazy_transfer(self._landed(self._landings[factored.counts]), make_steps.permute)
        if vertex.phase in (Phase.SOURCE, Phase.REDUCED) and not self.problem.collectives_only:
            yield lazy_transfer(GOAL, make_steps.chunked_transfer)
            target, *finer = self._landings or [()]
            for counts in finer:
                if sum(map(operator.ne, counts, target)) == 1:
                    yield lazy_transfer(
                        self._landed(self._landings[counts]), make_steps.chunked_transfer
                    )

    def _transfer(
        self, tail: Vertex, head: Vertex, make: Callable[..., Step | None]
    ) -> Iterator[Edge]:
        if step := make(self.problem, self._layout(tail), self._layout(head)):
            yield self._edge(tail, head, (step,))

    def _baselines(self) -> Iterator[Edge]:
        for baseline in BASELINES.values():
            steps = baseline(self.problem, Limits())
            if steps is not None and not any(faults(self.problem, steps)):
                yield self._edge(START, GOAL, steps)

    def _edge(self, tail: Vertex, head: Vertex, steps: Steps) -> Edge:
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
        sizes[list(self._source_space.devices)] = 0
        return int(np.count_nonzero(sizes)) <= len(self._source_space.devices)

    def _distances(self, phase: Phase, counts: TileCounts) -> dict[TileCounts, float]:
        if phase is Phase.LANDED:
            return self._after_landing
        may_send = phase is Phase.REDUCED or counts[-1] > 1
        return self._by_any_means if may_send else self._by_collectives

    def _landed(self, factored: FactoredLayout) -> Vertex:
        return GOAL if factored == self._target_space.factored else Vertex(Phase.LANDED, factored)

    def _space_of(self, vertex: Vertex) -> LayoutSpace:
        return self._target_space if vertex.phase is Phase.LANDED else self._source_space

    def _layout(self, vertex: Vertex) -> Layout:
        if vertex.factored:
            return self._space_of(vertex).layout(vertex.factored)
        return self.problem.target if vertex == GOAL else self.problem.source

    def _holdings(self, vertex: Vertex) -> Ints:
        if vertex.factored:
            return self._space_of(vertex).holdings(vertex.factored)
        return holdings(self._layout(vertex), self.problem.shape, len(self.problem.cluster))
