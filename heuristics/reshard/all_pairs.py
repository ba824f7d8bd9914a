"""The fastest collectives between any two layouts of one array, by Dijkstra's algorithm (1959).

This is for callers that price thousands of pairs: steps move whole mesh axes, and there are no
sends and no limit on memory.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from shardplan.heuristics.reshard.factoring import Factoring
from shardplan.heuristics.reshard.factors import (
    FactoredLayout,
    axis_factors,
    groups_along,
    pooled,
    to_factored,
    to_layout,
)
from shardplan.heuristics.reshard.tile_counts import CountGraph
from shardplan.model.communication.collectives import Collective
from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.reshard.steps import Step, Steps

_PER_STEP = 1e-15
"""Seconds that decide for the route with fewer steps, where two are equally fast."""


@dataclass(frozen=True)
class StepPath:
    """Steps, their predicted time, and the most bytes that one of them needs on a device."""

    steps: Steps
    seconds: float
    peak: int


class _Hop(NamedTuple):
    seconds: float
    memory: int
    step: Step


class AllPairsPaths:
    """Holds the shortest paths between all layouts that split a shape evenly."""

    def __init__(self, costs: CostModel, mesh: Mesh, shape: Shape, itemsize: int) -> None:
        self._costs, self._mesh, self._shape, self._itemsize = costs, mesh, shape, itemsize
        self._numbers: dict[FactoredLayout | None, int] = {}
        self._hops = self._explore()
        tails, heads = np.array(list(self._hops), dtype=np.int32).reshape(-1, 2).T
        weights = np.array([hop.seconds + _PER_STEP for hop in self._hops.values()], np.float64)
        graph = csr_array((weights, (tails, heads)), shape=(len(self._numbers), len(self._numbers)))
        self._previous = csgraph.dijkstra(graph, return_predecessors=True)[1].tolist()

    def route(self, source: Layout, target: Layout) -> StepPath:
        """The target may leave pending only what the source has pending."""
        first, path = self._number(source), [self._number(target)]
        while path[0] != first:
            path.insert(0, self._previous[first][path[0]])
            if path[0] < 0:
                raise InputError(f"no collectives lead from {source} to {target}")
        hops = [self._hops[edge] for edge in pairwise(path)]
        tile = self._itemsize * math.prod(source.tile_shape(self._shape))
        return StepPath(
            tuple(hop.step for hop in hops),
            sum(hop.seconds for hop in hops),
            max([tile, *(hop.memory for hop in hops)]),
        )

    def _number(self, layout: Layout) -> int:
        factored = to_factored(layout.with_rank(len(self._shape)), self._mesh.devices)
        if factored not in self._numbers:
            raise InputError(f"{layout} does not split the shape {list(self._shape)} evenly")
        return self._numbers[factored]

    def _explore(self) -> dict[tuple[int, int], _Hop]:
        """Every step, by the numbers of its ends. All layouts follow from the fully pending one."""
        shape, mesh = self._shape, self._mesh
        axes = [axis for axis in axis_factors(mesh).values() if axis.size > 1]
        factoring = Factoring(tuple(sorted({1, *(axis.end for axis in axes)})))
        layouts = [FactoredLayout(((),) * len(shape), pooled(axes))]
        count_graph = CountGraph(
            shape, self._itemsize, len(mesh), [layouts[0].counts], free_dims=len(shape)
        )
        self._numbers[layouts[0]] = 0
        price, hops = cache(self._costs.price), {}
        for tail, factored in enumerate(layouts):
            for move in count_graph.moves(factored.counts):
                for after, factors in factoring.outcomes(factored, move.kind, move.counts).items():
                    head = self._numbers.setdefault(after, len(layouts))
                    if head == len(layouts):
                        layouts.append(after)
                    seconds, step = 0.0, Step(move.kind, to_layout(after, mesh))
                    if move.kind.in_groups:
                        groups = groups_along(factors, mesh.devices)
                        seconds, algorithm = price(Collective(move.kind), groups, move.buffer)
                        step = Step(move.kind, step.layout, groups, algorithm.value)
                    hops[tail, head] = _Hop(seconds, move.memory, step)
        return hops
