"""Proofs about a placement problem that need no search."""

import math

import numpy as np
from numpy.typing import NDArray

from shardplan.model.arrays import Floats
from shardplan.model.errors import some_of
from shardplan.model.placement.memory import memory_alone
from shardplan.model.placement.path_bounds import path_bound
from shardplan.model.placement.problem import Objective, PlacementProblem, Workload
from shardplan.model.units import format_bytes


def candidates(problem: PlacementProblem) -> NDArray[np.bool_]:
    """Nodes by devices: whether the node is allowed there and could fit if nothing else ran."""
    room = np.array([np.iinfo(np.int64).max if c is None else c for c in problem.capacities])
    return problem.allowed & (memory_alone(problem)[:, None] <= room)


def obstacle(problem: PlacementProblem) -> str | None:
    """A reason why no placement exists, if a plain one can be seen."""
    homeless = np.flatnonzero(~candidates(problem).any(axis=1))
    if homeless.size:
        return _homeless(problem, int(homeless[0]))
    if None not in problem.capacities:
        room = sum(capacity or 0 for capacity in problem.capacities)
        resident = [i for i, t in enumerate(problem.tensors) if t.resident and t.readers]
        need = max(int(w.held.sum() + w.sizes[resident].sum()) for w in problem.workloads)
        if need > room:
            return (
                f"the weights and other resident data take {format_bytes(need)}, "
                f"{format_bytes(need - room)} more than all devices have together"
            )
    return None


def lower_bound(problem: PlacementProblem) -> float:
    """A bound from each node's best time and, for latency, from a longest path."""
    usable = candidates(problem)
    return math.fsum(
        work.weight * _compute_bound(problem, work, np.where(usable, work.times, np.inf))
        for work in problem.workloads
    )


def relative_speeds(times: Floats) -> Floats:
    """Per device, the best possible time for the nodes that it can run, over its own."""
    usable = np.isfinite(times)
    fastest = np.where(usable, times.min(axis=1, keepdims=True), 0).sum(axis=0)
    speeds: Floats = fastest / np.maximum(times.sum(axis=0, where=usable), 1e-300)
    return speeds


def _compute_bound(problem: PlacementProblem, workload: Workload, times: Floats) -> float:
    fastest = times.min(axis=1)
    if problem.objective is Objective.SERIAL:
        return math.fsum(fastest)
    average = 0.0 if problem.pools else _average_load(times)
    if problem.objective is Objective.THROUGHPUT:
        return max(average, float(np.bincount(problem.group_of, fastest).max()))
    return max(average, path_bound(problem, workload, times))


def _average_load(times: Floats) -> float:
    """The largest load is at least any weighted mean of loads. Fast devices should weigh more."""
    speeds = np.maximum(relative_speeds(times), 1e-9)
    return max(
        math.fsum((times * weights / weights.sum()).min(axis=1))
        for weights in (speeds, np.ones_like(speeds))
    )


def _homeless(problem: PlacementProblem, node: int) -> str:
    members = problem.groups[problem.group_of[node]]
    names = some_of(repr(problem.nodes[member].name) for member in members)
    who = f"node {names}" if len(members) == 1 else f"the colocated group of {names}"
    devices = np.flatnonzero(problem.allowed[node]).tolist()
    if not devices:
        return f"no device may run {who}: check pins and unsupported operators"
    roomiest = max(devices, key=lambda device: problem.capacities[device] or 0)
    need, room = int(memory_alone(problem)[node]), problem.capacities[roomiest] or 0
    sizes = np.max([workload.sizes for workload in problem.workloads], axis=0)
    touched = [t for member in members for t in problem.reads[member] + problem.writes[member]]
    largest = max(touched, key=lambda tensor: sizes[tensor], default=None)
    culprit = ""
    if largest is not None and sizes[largest] <= need:
        kind = "weight" if problem.tensors[largest].resident else "tensor"
        culprit = f" ({kind} {problem.tensors[largest].name!r} is {format_bytes(sizes[largest])})"
    return (
        f"{who} fits nowhere: it needs {format_bytes(need)}{culprit}, which is "
        f"{format_bytes(need - room)} more than {problem.cluster.names[roomiest]} has"
    )
