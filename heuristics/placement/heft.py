"""List scheduling by heterogeneous earliest finish time (Topcuoglu, Hariri and Wu, 2002).

Nodes are ranked by the longest path from them to the end. Each in turn goes to the device with room
on which it would finish first.
"""

import math

import numpy as np

from shardplan.heuristics.clock import check_time
from shardplan.heuristics.placement.order import even_load, pipeline_blocks
from shardplan.heuristics.placement.packing import DeviceMemory
from shardplan.model.arrays import Floats
from shardplan.model.placement.problem import Objective, Placement, PlacementProblem
from shardplan.model.placement.timing import transfer_time
from shardplan.model.result import Limits

Inputs = list[set[tuple[int, int]]]
"""Per task, each (tensor, producing task) that it waits for."""


def heft(problem: PlacementProblem, limits: Limits) -> Placement | None:
    """Takes tasks by longest remaining path, each to the device with room that ends it first.

    Colocated nodes are one task. Where a pipeline is needed, data only moves to later devices.
    For throughput a device works on another sample rather than wait, so only its load counts.
    No task is inserted into an idle gap, since a placement does not fix start times.
    """
    tasks = pipeline_blocks(problem)
    task_of = {node: task for task, nodes in enumerate(tasks) for node in nodes}
    inputs = _inputs(problem, task_of, len(tasks))
    node_times = np.where(problem.allowed, problem.weighted_times, np.inf)
    times = np.array([node_times[nodes].sum(axis=0) for nodes in tasks])
    if np.isinf(times).all(axis=1).any():
        return None
    memories = [DeviceMemory(problem, capacity) for capacity in problem.capacities]
    in_order = problem.contiguous or problem.runs_visits
    devices, level = list(range(problem.num_devices)), 0.0
    if problem.contiguous and problem.objective is Objective.THROUGHPUT:
        # No task can go back, so fill each stage first, and leave the remainder to a fast one.
        devices.sort(key=lambda device: not problem.cluster.devices[device].is_cpu)
        level = even_load(problem)
    free = [0.0] * problem.num_devices
    homes: dict[int, int] = {}
    finishes: dict[int, float] = {}
    lowest: dict[int, int] = {}
    for task in np.argsort(-_remaining_paths(problem, inputs, times), kind="stable").tolist():
        check_time()
        floor = 0
        for _, source in inputs[task] if in_order else ():
            floor = max(floor, lowest[source])
        ends = {}
        for stage, (device, time) in enumerate(zip(devices, times[task, devices], strict=True)):
            if time < math.inf and (stage >= floor or device in problem.pools):
                fetches = [
                    (finishes[source], transfer_time(problem, tensor, homes[source], device))
                    for tensor, source in inputs[task]
                ]
                if problem.objective is Objective.THROUGHPUT:
                    start = free[device] + sum(fetch for _, fetch in fetches)
                else:
                    start = max([free[device], *map(sum, fetches)])
                ends[device] = start + time
        ranked = sorted(ends, key=lambda device: max(ends[device], level))
        roomy = (d for d in ranked if memories[d].try_add(tasks[task]))
        if (home := next(roomy, None)) is None:
            return None
        homes[task], finishes[task] = home, ends[home]
        if home in problem.pools:
            lowest[task] = floor + any(homes[s] not in problem.pools for _, s in inputs[task])
        else:
            free[home], lowest[task] = ends[home], devices.index(home)
    return tuple(homes[task_of[node]] for node in range(problem.num_nodes))


def _inputs(problem: PlacementProblem, task_of: dict[int, int], num_tasks: int) -> Inputs:
    inputs: Inputs = [set() for _ in range(num_tasks)]
    forward = set(problem.forward_edges)
    for index, tensor in enumerate(problem.tensors):
        if (producer := tensor.producer) is not None:
            for reader in tensor.readers:
                if (producer, reader) in forward and task_of[producer] != task_of[reader]:
                    inputs[task_of[reader]].add((index, task_of[producer]))
    return inputs


def _remaining_paths(problem: PlacementProblem, inputs: Inputs, times: Floats) -> Floats:
    """HEFT's upward ranks, from mean times and the mean transfer between neighbouring devices."""
    means = times.mean(axis=1, where=np.isfinite(times))
    ranks: Floats = means.copy()
    count = problem.num_devices
    for task in reversed(range(len(inputs))):
        check_time()
        for tensor, source in inputs[task]:
            moves = sum(transfer_time(problem, tensor, d, (d + 1) % count) for d in range(count))
            ranks[source] = max(ranks[source], means[source] + moves / count + ranks[task])
    return ranks
