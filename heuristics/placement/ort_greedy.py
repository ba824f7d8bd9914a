"""ONNX Runtime's capacity-aware partitioning."""

import numpy as np

from shardplan.model.placement.accounting import estimated_charges
from shardplan.model.placement.problem import Memory, Placement, PlacementProblem
from shardplan.model.result import Limits


def ort_greedy(problem: PlacementProblem, limits: Limits) -> Placement | None:
    """Fills an accelerator in the stored order, and leaves it at the first node that does not fit.

    As in ONNX Runtime, memory is never freed, transfers cost nothing, a node must leave the
    budget strictly unspent, and a node that the device cannot run is skipped without ending the
    walk. Each further accelerator, and last the CPU, takes what is left in the same way.
    """
    charges = np.max([_charges(problem, index) for index in range(len(problem.workloads))], axis=0)
    group_charges = np.zeros(len(problem.groups), dtype=np.int64)
    np.add.at(group_charges, problem.group_of, charges)
    homes: dict[int, int] = {}
    is_waiting = np.ones(len(problem.groups), dtype=bool)
    leaders = np.array([members[0] for members in problem.groups], dtype=np.int64)
    devices = problem.cluster.devices
    for device in sorted(range(len(devices)), key=lambda index: devices[index].is_cpu):
        used, capacity = 0, problem.capacities[device]
        for group in np.flatnonzero(is_waiting & problem.allowed[leaders, device]):
            used += group_charges[group]
            if capacity is not None and used >= capacity:
                break
            homes[int(group)] = device
            is_waiting[group] = False
    if len(homes) < len(problem.groups):
        return None
    return tuple(homes[group] for group in problem.group_of)


def _charges(problem: PlacementProblem, index: int) -> list[int]:
    workload = problem.workloads[index]
    charges = workload.held.copy()
    if problem.memory is Memory.LIVE:
        charges += np.array(estimated_charges(problem, workload)) + workload.scratch
    else:
        for tensor, size in zip(problem.tensors, workload.sizes, strict=True):
            if tensor.resident and tensor.readers:
                charges[tensor.readers[0]] += size
    return [int(charge) for charge in charges]
