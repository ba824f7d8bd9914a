"""Orders of nodes and of devices along which a pipeline can be cut."""

import math
from collections.abc import Iterable

import networkx as nx
import numpy as np

from shardplan.heuristics.placement.flat import FlatGraph
from shardplan.model.arrays import Ints
from shardplan.model.placement.problem import PlacementProblem


def pipeline_blocks(problem: PlacementProblem) -> list[list[int]]:
    """The smallest sets of nodes that no pipeline can separate, in a topological order."""
    group_of = problem.group_of
    if len(problem.groups) == problem.num_nodes:
        return problem.groups
    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(problem.groups)))
    graph.add_edges_from((group_of[u], group_of[v]) for u, v in problem.forward_edges)
    condensed = nx.condensation(graph)
    blocks = {
        block: sorted(node for group in groups for node in problem.groups[group])
        for block, groups in condensed.nodes(data="members")
    }
    order = nx.lexicographical_topological_sort(condensed, key=lambda block: blocks[block][0])
    return [blocks[block] for block in order]


def device_orders(problem: PlacementProblem) -> list[list[int]]:
    """A few promising stage orders: as listed, fastest first, and each of those reversed."""
    totals = problem.weighted_times.sum(axis=0, where=problem.allowed)
    listed = list(range(problem.num_devices))
    by_speed = sorted(listed, key=lambda device: totals[device])
    twin_of = {device: members[0] for members in problem.twins for device in members}
    orders = (listed, by_speed, listed[::-1], by_speed[::-1])
    distinct = {tuple(twin_of[device] for device in order): order for order in orders[::-1]}
    return list(distinct.values())[::-1]


def even_load(problem: PlacementProblem) -> float:
    """The compute time per stage if every device got work in proportion to its speed."""
    totals = problem.weighted_times.sum(axis=0, where=problem.allowed)
    return float(1 / (1 / totals).sum()) if totals.all() else math.inf


class BlockGraph:
    """The order among blocks: sets of groups that a cut through a topological order keeps whole.

    A group of backward nodes has no place in the order, so it joins the neighbour that is
    dearest to part from.
    """

    def __init__(self, problem: PlacementProblem, graph: FlatGraph) -> None:
        group_of = problem.group_of
        blocks = pipeline_blocks(problem)
        ordered = [b for b in blocks if any(problem.is_forward[v] for v in b)] or blocks
        block_of = {group_of[v]: block for block, nodes in enumerate(ordered) for v in nodes}
        if len(ordered) < len(blocks):
            _attach_rest(block_of, graph)
        self.block_of = np.array([block_of.get(g, 0) for g in range(len(problem.groups))])
        self._inputs: list[list[int]] = [[] for _ in ordered]
        self._outputs: list[list[int]] = [[] for _ in ordered]
        edges = {(block_of[group_of[u]], block_of[group_of[v]]) for u, v in problem.forward_edges}
        for source, target in sorted(edges):
            if source != target:
                self._inputs[target].append(source)
                self._outputs[source].append(target)

    def depth_first(self) -> Ints:
        """A topological order that finishes one branch before the next."""
        return _postorder(self._inputs, self._outputs, list(range(len(self._inputs))))

    def random_order(self, rng: np.random.Generator) -> Ints:
        """Depth first from either end, or with the branches advancing side by side."""
        count, flipped = len(self._inputs), rng.random() < 0.5
        inputs, outputs = (
            (self._outputs, self._inputs) if flipped else (self._inputs, self._outputs)
        )
        order = _postorder(inputs, outputs, rng.permutation(count).tolist())
        if rng.random() < 0.5:
            depths = rng.lognormal(sigma=2, size=count).tolist()
            for block in order.tolist():
                depths[block] += max((depths[source] for source in inputs[block]), default=0)
            order = np.argsort(depths)
        return order[::-1] if flipped else order


def _attach_rest(block_of: dict[int, int], graph: FlatGraph) -> None:
    """Grows the blocks over the other groups along a maximum spanning tree."""
    ties = nx.Graph()
    ties.add_edges_from(((-1, group) for group in block_of), weight=math.inf)
    for net in np.argsort(graph.strengths).tolist():
        producer, *readers = graph.pins.items[slice(*graph.pins.starts[net : net + 2])].tolist()
        ties.add_edges_from(((producer, r) for r in readers), weight=graph.strengths[net])
    for near, far in nx.bfs_edges(nx.maximum_spanning_tree(ties), -1):
        if near >= 0:
            block_of[far] = block_of[near]


def _postorder(inputs: list[list[int]], outputs: list[list[int]], ranks: list[int]) -> Ints:
    """Each block just after the inputs that it still lacks, which go by rank."""

    def by_rank(blocks: Iterable[int]) -> list[int]:
        return sorted(blocks, key=ranks.__getitem__, reverse=True)

    stack = by_rank(block for block, readers in enumerate(outputs) if not readers)
    order: dict[int, None] = {}
    while stack:
        if missing := [block for block in inputs[stack[-1]] if block not in order]:
            stack += by_rank(missing)
        else:
            order[stack.pop()] = None
    return np.array(list(order), dtype=np.int64)
