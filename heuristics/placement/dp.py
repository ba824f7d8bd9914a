"""Dynamic programming: the best pipeline whose stages are runs of one topological order."""

import itertools
import math
from collections.abc import Iterator
from time import monotonic

import numpy as np

from shardplan.heuristics.placement.flat import FlatGraph, flatten, node_homes
from shardplan.heuristics.placement.order import BlockGraph, device_orders
from shardplan.heuristics.placement.segment_costs import Segments
from shardplan.model.placement.problem import (
    Floats,
    Ints,
    Objective,
    Placement,
    PlacementProblem,
    Transfers,
)
from shardplan.model.result import Limits

_MAX_CUTS = 600
"""A longer order is cut only at this many places, which keeps the time linear in its length."""
_CUTS_PER_REVISION = 200
_MAX_STATES = 100

Chains = list[list[int]]
"""Lists of devices. A pipeline interleaves them, and keeps the order within each."""
State = tuple[tuple[int, ...], int]
"""The number of devices used from each chain, and the last of them."""


def dp(problem: PlacementProblem, limits: Limits) -> Placement | None:
    """Cuts the depth-first order. For latency it minimises the stages' total time."""
    planner = PipelinePlanner(problem, flatten(problem))
    found = planner.cut(planner.blocks.depth_first(), monotonic() + limits.time_limit)
    return None if found is None else node_homes(problem, found[0])


class PipelinePlanner:
    def __init__(self, problem: PlacementProblem, graph: FlatGraph) -> None:
        self.problem, self.graph = problem, graph
        self.blocks = BlockGraph(problem, graph)
        self._combine = np.maximum if problem.objective is Objective.THROUGHPUT else np.add
        self._chain_sets = _chain_sets(problem)

    def revisions(self, rng: np.random.Generator) -> Iterator[Placement]:
        """Cuts random orders. Each keeps the last plan's stages together, so none is worse."""
        stage_of = None
        for attempt in itertools.count():
            order = self.blocks.random_order(rng) if attempt else self.blocks.depth_first()
            keep = None
            if stage_of is not None:
                order = order[np.argsort(stage_of[order], kind="stable")]
                keep = np.flatnonzero(np.diff(stage_of[order])) + 1
            if found := self.cut(order, math.inf, keep, rng):
                stage_of = np.zeros(len(order), dtype=np.int64)
                stage_of[self.blocks.block_of] = found[1]
                yield node_homes(self.problem, found[0])
            elif attempt > 20:
                return

    def cut(
        self,
        order: Ints,
        deadline: float,
        keep: Ints | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Ints, Ints] | None:
        """Each group's device and stage. Cuts are tried at and around the positions `keep`."""
        position = np.argsort(order)[self.blocks.block_of]
        if keep is None or rng is None:
            cuts = self._cheapest_cuts(position, len(order))
        else:
            cuts = _cuts_around(keep, len(order), rng)
        bucket_of = np.searchsorted(cuts, position, side="right")
        segments = Segments(self.graph, bucket_of)
        best: tuple[float, list[tuple[int, int]]] = (math.inf, [])
        for chains in self._chain_sets:
            best = min(best, self._best_stages(segments, chains))
            if best[1] and monotonic() > deadline:
                break
        if best[0] == math.inf:
            return None
        stops, devices = np.array(best[1]).T
        stage_of = np.searchsorted(stops, bucket_of, side="right")
        return devices[stage_of], stage_of

    def _cheapest_cuts(self, position: Ints, length: int) -> Ints:
        """In each of equally long windows, the place that the least traffic crosses."""
        starts, pins = self.graph.pins
        crossing = np.zeros(length + 1)
        for extreme, sign in ((np.minimum, 1), (np.maximum, -1)):
            ends = extreme.reduceat(position[pins], starts[:-1])
            np.add.at(crossing, ends + 1, sign * self.graph.strengths)
        crossing = crossing.cumsum()
        windows = np.array_split(np.arange(1, length), _MAX_CUTS)
        return np.array([w[crossing[w].argmin()] for w in windows if len(w)], dtype=np.int64)

    def _best_stages(
        self, segments: Segments, chains: Chains
    ) -> tuple[float, list[tuple[int, int]]]:
        """The least cost, and each stage's end and device."""
        direct = self.problem.transfers is Transfers.DIRECT
        start: State = ((0,) * len(chains), chains[0][0])
        costs: dict[State, Floats] = {start: np.append(0, np.full(segments.size - 1, np.inf))}
        entries: dict[State, list[tuple[State, int]]] = {}
        layer = [start]
        for _ in range(sum(map(len, chains))):
            following: dict[State, Floats] = {}
            for state, (index, chain) in itertools.product(layer, enumerate(chains)):
                used, sender = state
                if used[index] < len(chain):
                    device = chain[used[index]]
                    counts = tuple(count + (i == index) for i, count in enumerate(used))
                    after = (counts, device if direct else sender)
                    totals = self._combine(costs[state][:, None], segments.loads(device, sender))
                    following[after] = totals.min(axis=0).clip(max=following.get(after))
                    entries.setdefault(after, []).append((state, device))
            costs |= following
            layer = list(following)
        state, stop = min(layer, key=lambda final: costs[final][-1]), segments.size - 1
        cost, stages = float(costs[state][stop]), []
        while state != start:
            ways = [
                self._combine(costs[before], segments.loads(device, before[1])[:, stop])
                for before, device in entries[state]
            ]
            way, first = divmod(int(np.argmin(ways)), segments.size)
            state, device = entries[state][way]
            stages.append((stop, device))
            stop = first
        return cost, stages[::-1]


def _chain_sets(problem: PlacementProblem) -> list[Chains]:
    """Every order of the devices if they are of few kinds, and otherwise a few orders."""
    if problem.pools:
        pool = min(problem.pools)
        orders = {tuple(d for d in o if d not in problem.pools) for o in device_orders(problem)}
        return [[[pool, *(d for stage in order for d in (stage, pool))]] for order in orders]
    if math.prod(len(members) + 1 for members in problem.twins) <= _MAX_STATES:
        return [problem.twins]
    return [[order] for order in device_orders(problem)]


def _cuts_around(keep: Ints, length: int, rng: np.random.Generator) -> Ints:
    """The kept cuts, the ends, and random places that mostly lie near one of those."""
    centres = rng.choice(np.append(keep, (0, length)), _CUTS_PER_REVISION)
    distances = length ** rng.random(_CUTS_PER_REVISION) * rng.choice((-1, 1), _CUTS_PER_REVISION)
    cuts = np.union1d(keep, centres + distances.astype(np.int64))
    return cuts[(cuts > 0) & (cuts < length)]
