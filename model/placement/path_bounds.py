"""Bounds on latency from one long path through the graph.

In a pipeline, a stage that holds two steps of the path also holds all that lies between them.
"""

import math
from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Floats
from shardplan.model.placement.problem import PlacementProblem, Workload

_MAX_WORK = 10**9
"""Nodes times the square of the path's length, which is what `_staged_path` takes."""


class _Path(NamedTuple):
    """A path's nodes and, per node of the graph, the last step before it and the first after."""

    nodes: list[int]
    leaves: list[int]
    rejoins: list[int]

    def encloses(self, node: int) -> bool:
        return self.leaves[node] >= 0 and self.rejoins[node] < len(self.nodes)


def path_bound(problem: PlacementProblem, workload: Workload, times: Floats) -> float:
    """`times` is infinite wherever a node cannot go."""
    fastest = times.min(axis=1)
    path = _longest_path(problem, fastest.tolist())
    bound = math.fsum(fastest[path.nodes])
    if not problem.contiguous or not all(problem.is_forward):
        return bound
    if not problem.pools:
        # Side branches run in turn too, but for the few sections in which the device changes.
        side_work = np.sort(_side_work(path, fastest))[::-1]
        bound += math.fsum(side_work[problem.num_devices - 1 :])
    if problem.runs_visits and problem.num_nodes * len(path.nodes) ** 2 <= _MAX_WORK:
        bound = max(bound, _staged_path(problem, workload, times, path))
    return bound


def _longest_path(problem: PlacementProblem, times: list[float]) -> _Path:
    finishes, latest_input = list(times), {}
    for source, target in problem.edges:
        if finishes[source] + times[target] >= finishes[target]:
            finishes[target], latest_input[target] = finishes[source] + times[target], source
    nodes = [int(np.argmax(finishes))]
    while nodes[-1] in latest_input:
        nodes.append(latest_input[nodes[-1]])
    nodes.reverse()
    leaves, rejoins = [-1] * problem.num_nodes, [len(nodes)] * problem.num_nodes
    for step, node in enumerate(nodes):
        leaves[node] = rejoins[node] = step
    for source, target in problem.edges:
        leaves[target] = max(leaves[target], leaves[source])
    for source, target in reversed(problem.edges):
        rejoins[source] = min(rejoins[source], rejoins[target])
    return _Path(nodes, leaves, rejoins)


def _side_work(path: _Path, times: Floats) -> Floats:
    """Per section of the path, the time of the nodes that branch off and rejoin within it."""
    _, leaves, rejoins = path
    side = [v for v in range(len(times)) if path.encloses(v) and leaves[v] < rejoins[v]]
    bypasses = np.zeros(len(path.nodes), dtype=np.int64)
    for node in side:
        bypasses[leaves[node] + 1] += 1
        bypasses[rejoins[node]] -= 1
    section_of = (bypasses.cumsum() == 0).cumsum()
    return np.bincount(section_of[[leaves[v] for v in side]], times[side]).astype(np.float64)


def _staged_path(
    problem: PlacementProblem, workload: Workload, times: Floats, path: _Path
) -> float:
    """The best way to cut the path into visits and steps in a pool, each waiting for the last."""
    stages = [device for device in range(problem.num_devices) if device not in problem.pools]
    in_pool = times[np.ix_(path.nodes, sorted(problem.pools))].min(axis=1, initial=np.inf)
    visits = _visit_times(problem, workload, times[:, stages].min(axis=1, initial=np.inf), path)
    room = max((problem.capacities[device] or math.inf for device in stages), default=0)
    visits[_visit_sizes(problem, workload, path) > room] = np.inf
    finishes = np.full((len(path.nodes) + 1, len(stages) + 1), np.inf)  # By steps and visits.
    finishes[0] = 0
    for step, pooled in enumerate(in_pool):
        visited = (finishes[: step + 1, :-1] + visits[: step + 1, step, None]).min(axis=0)
        finishes[step + 1] = np.minimum(finishes[step] + pooled, np.append(np.inf, visited))
    # With no way at all there is no plan, which is for the solver to explain.
    return float(finishes[-1, -1]) if finishes[-1, -1] < np.inf else 0.0


def _visit_times(
    problem: PlacementProblem, workload: Workload, times: Floats, path: _Path
) -> Floats:
    """By first and last step: a visit's compute, and the copies that it cannot avoid."""
    _, leaves, rejoins = path
    totals = np.zeros((len(path.nodes), len(path.nodes)))
    for node in filter(path.encloses, range(problem.num_nodes)):
        totals[: leaves[node] + 1, rejoins[node] :] += times[node]
    for tensor, time in zip(problem.tensors, workload.copy_times.tolist(), strict=True):
        if tensor.producer is not None and tensor.readers:
            source, reader = tensor.producer, max(tensor.readers, key=leaves.__getitem__)
            totals[rejoins[source] + 1 : leaves[reader] + 1, rejoins[reader] :] += time
            totals[: leaves[source] + 1, rejoins[source] : max(0, leaves[reader])] += time
    return totals


def _visit_sizes(problem: PlacementProblem, workload: Workload, path: _Path) -> Floats:
    """By first and last step: the bytes that a visit's nodes, and those tied to them, hold."""
    totals = np.zeros((len(path.nodes), len(path.nodes)))
    for members in problem.groups:
        for node in list(filter(path.encloses, members))[-1:]:
            totals[: path.leaves[node] + 1, path.rejoins[node] :] += workload.held[members].sum()
    return totals
