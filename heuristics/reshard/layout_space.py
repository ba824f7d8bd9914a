"""The layouts on the devices of one end of a reshard, and the price of moving between them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from shardplan.heuristics.reshard.factoring import Factoring
from shardplan.heuristics.reshard.factors import (
    FactoredLayout,
    Factors,
    TileCounts,
    divisors,
    groups_along,
    to_factored,
    to_layout,
)
from shardplan.heuristics.reshard.tile_counts import CountGraph, CountMove
from shardplan.model.arrays import Ints
from shardplan.model.communication.collectives import Collective
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.pieces import holdings
from shardplan.model.reshard.problem import Objective, ReshardProblem
from shardplan.model.reshard.steps import StepKind

FREE_DIMS = 4
"""This many dims may be split in any even way: those that an end splits, then the longest."""

EXHAUSTIVE_PRIMES = 4
"""Every choice of factors is tried if the number of devices has at most this many prime factors."""

# Both ends, and all methods of a solve, mostly share one.
_count_graph = lru_cache(maxsize=2)(CountGraph)


class LayoutSpace:
    """The devices of `end`, which is the source or the target, in the order of its mesh.

    Attributes
    ----------
    factored, goal
        `end`, and the target if factors of these devices can express it.
    room
        The smallest capacity among the devices.
    """

    def __init__(self, problem: ReshardProblem, end: Layout) -> None:
        self._problem, self.devices = problem, end.mesh.devices
        shape, target = problem.shape, problem.target.with_rank(len(problem.shape))
        self._meshes = [m for m in (end.mesh, target.mesh) if m.devices == self.devices]
        self.factored, self.goal = self._factored(end), self._factored(target)
        choices = None if _count_primes(len(self.devices)) <= EXHAUSTIVE_PRIMES else 1
        self.factoring = Factoring(divisors(len(self.devices)), self.goal, choices)
        both = (layout.with_rank(len(shape)) for layout in (problem.source, target))
        ends = tuple((*layout.counts, layout.summands) for layout in both)
        self.count_graph = _count_graph(shape, problem.itemsize, len(self.devices), ends, FREE_DIMS)
        self.room = int(problem.capacities[list(self.devices)].min())
        self._is_uniform = problem.cluster.topology.are_alike(self.devices)
        self._seconds = cache(self._price)
        self._least_seconds = cache(self._least_price)
        self._dim_spans = cache(self._find_spans)
        self._presence = holdings(Layout(end.mesh), (), len(problem.cluster))

    def layout(self, factored: FactoredLayout) -> Layout:
        return to_layout(factored, *self._meshes)

    def holdings(self, factored: FactoredLayout) -> Ints:
        """The `holdings` of its layout, put together from those of single dims."""
        spans = map(self._dim_spans, self._problem.shape, factored.dims)
        return np.concatenate((self._presence, *spans), axis=1)

    def refinements(self) -> dict[TileCounts, FactoredLayout]:
        """By tile counts: the end, and each finer layout that splits its innermost copies."""
        if self.factored is None:
            return {}
        first_choice = replace(self.factoring, choices=1)
        slices = (
            m for m in self.count_graph.moves(self.factored.counts) if m.kind is StepKind.SLICE
        )
        finer = (t for move in slices for t in first_choice.outcomes(self.factored, *move[:2]))
        return {factored.counts: factored for factored in (self.factored, *finer)}

    def cost(self, move: CountMove, factors: Factors) -> float:
        """What the evaluator charges for the move, in groups along `factors`."""
        return (
            self._seconds(move.kind, factors, move.buffer) if self._timed(move) else move.received
        )

    def least_cost(self, move: CountMove) -> float:
        if not self._timed(move):
            return move.received
        return self._least_seconds(move.kind, move.members, move.buffer)

    def distances(
        self, exits: Mapping[TileCounts, float], *kinds: StepKind
    ) -> dict[TileCounts, float]:
        """By tile counts, the least that it costs to reach an exit by moves of `kinds` that fit."""

        def weigh(move: CountMove) -> float:
            usable = move.kind in kinds and move.memory <= self.room
            return self.least_cost(move) if usable else math.inf

        return self.count_graph.distances(exits, weigh)

    def _factored(self, layout: Layout) -> FactoredLayout | None:
        """None also for the uneven tiles of a nested layout, which factors cannot express."""
        shape = self._problem.shape
        split_once = Layout(layout.mesh, layout.spec, layout.partial).with_rank(len(shape))
        is_regular = np.array_equal(split_once.spans(shape), layout.spans(shape))
        return to_factored(split_once, self.devices) if is_regular else None

    def _timed(self, move: CountMove) -> bool:
        return self._problem.objective is Objective.TIME and move.kind.in_groups

    def _price(self, kind: StepKind, factors: Factors, buffer: int) -> float:
        groups = groups_along(factors, self.devices)
        return self._problem.costs.price(Collective(kind), groups, buffer).seconds

    def _least_price(self, kind: StepKind, members: int, buffer: int) -> float:
        choices = self.factoring.sets(members)
        if self._is_uniform:
            return self._seconds(kind, next(choices), buffer)
        return min(self._seconds(kind, factors, buffer) for factors in choices)

    def _find_spans(self, size: int, factors: Factors) -> Ints:
        layout = self.layout(FactoredLayout((factors,)))
        return holdings(layout, (size,), len(self._problem.cluster))[:, 1:]


def _count_primes(number: int) -> int:
    return 0 if number == 1 else 1 + _count_primes(number // divisors(number)[1])
