"""Memory counted as ONNX Runtime counts it: a fixed charge per node, which is never freed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardplan.model.placement.problem import Memory, PlacementProblem, Workload


def with_accounting(problem: PlacementProblem, charges: Mapping[str, int]) -> PlacementProblem:
    """The problem with each node's memory replaced by its charge in bytes, weights included.

    A node without a charge gets ONNX Runtime's estimate, so that it never counts as zero. Only
    the first reader of a shared weight is charged for it, but every device that reads it holds
    it. So such a weight is taken out of the charge, and stays a resident tensor.
    """
    tensors = problem.tensors
    kept = [i for i, tensor in enumerate(tensors) if not tensor.resident or len(tensor.readers) > 1]
    workloads = []
    for workload in problem.workloads:
        estimates = zip(problem.nodes, estimated_charges(problem, workload), strict=True)
        held = np.array([charges.get(node.name, estimate) for node, estimate in estimates])
        for index in kept:
            if tensors[index].resident:
                held[tensors[index].readers[0]] -= workload.sizes[index]
        workloads.append(
            replace(
                workload,
                held=np.maximum(held, 0) + workload.held,
                sizes=workload.sizes[kept],
                absent=frozenset(new for new, old in enumerate(kept) if old in workload.absent),
            )
        )
    return replace(
        problem,
        tensors=tuple(tensors[index] for index in kept),
        workloads=tuple(workloads),
        memory=Memory.RESIDENT,
    )


def estimated_charges(problem: PlacementProblem, workload: Workload) -> list[int]:
    """ONNX Runtime's charge per node without statistics: 1.5 times its new weights and outputs."""
    charges = [0] * problem.num_nodes
    for tensor, size in zip(problem.tensors, workload.sizes.tolist(), strict=True):
        if tensor.producer is not None:
            charges[tensor.producer] += size
        elif tensor.resident and tensor.readers:
            charges[tensor.readers[0]] += size
    return [size + size // 2 for size in charges]
