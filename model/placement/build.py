"""Turns an operator graph and a cluster into a placement problem."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from shardplan.model.cluster import Cluster
from shardplan.model.errors import InputError, unknown_name
from shardplan.model.graph import Graph, Operator
from shardplan.model.placement.problem import Memory, Node, PlacementProblem, Tensor, Workload
from shardplan.model.work import operator_work

MeasuredTimes = Mapping[str, Mapping[str, float]]
"""Seconds by device kind, then by operator name."""


def from_graph(graph: Graph, cluster: Cluster, measured: MeasuredTimes) -> PlacementProblem:
    """One node per operator that runs, timed by `measured` or else by the cost model."""
    operators = [operator for operator in graph.operators if not operator.folded]
    tensors = _tensors(graph, operators)
    works = [operator_work(operator, graph.values) for operator in operators]
    times = np.empty((len(operators), len(cluster)))
    for column, device in enumerate(cluster.devices):
        known = measured.get(device.kind, {})
        times[:, column] = [
            known[operator.name] if operator.name in known else work.time(device)
            for operator, work in zip(operators, works, strict=True)
        ]
        if device.unsupported:
            times[[bool(_op_types(o) & device.unsupported) for o in operators], column] = np.inf
    workload = Workload(
        times,
        sizes=np.array([graph.values[tensor.name].num_bytes for tensor in tensors], dtype=np.int64),
        held=np.zeros(len(operators), dtype=np.int64),
        scratch=np.array([work.scratch for work in works], dtype=np.int64),
    )
    nodes = tuple(Node(operator.name, operator.op_type) for operator in operators)
    io_device = next((d for d, device in enumerate(cluster.devices) if device.is_cpu), None)
    return PlacementProblem(cluster, nodes, tensors, (workload,), io_device=io_device)


def with_accounting(problem: PlacementProblem, charges: Mapping[str, int]) -> PlacementProblem:
    """Counts memory as a fixed charge per node that includes its weights, as ONNX Runtime does.

    A node without a charge gets ONNX Runtime's estimate, so that it never counts as zero.
    """
    workloads = []
    kept = [index for index, tensor in enumerate(problem.tensors) if not tensor.resident]
    for workload in problem.workloads:
        estimates = zip(problem.nodes, estimated_charges(problem, workload), strict=True)
        held = np.array([charges.get(node.name, estimate) for node, estimate in estimates])
        workloads.append(replace(workload, held=held, sizes=workload.sizes[kept]))
    tensors = tuple(problem.tensors[index] for index in kept)
    return replace(problem, tensors=tensors, workloads=tuple(workloads), memory=Memory.RESIDENT)


def estimated_charges(problem: PlacementProblem, workload: Workload) -> list[int]:
    """ONNX Runtime's charge per node without statistics: 1.5 times its new weights and outputs."""
    own = [0] * problem.num_nodes
    for tensor, size in zip(problem.tensors, workload.sizes.tolist(), strict=True):
        if tensor.producer is not None:
            own[tensor.producer] += size
        elif tensor.resident and tensor.readers:
            own[tensor.readers[0]] += size
    return [size + size // 2 for size in own]


def with_cluster_rules(problem: PlacementProblem) -> PlacementProblem:
    """Builds the cluster's pins, colocations and unsupported operators into the problem."""
    cluster = problem.cluster
    barred = np.zeros((problem.num_nodes, problem.num_devices), dtype=bool)
    for column, device in enumerate(cluster.devices):
        barred[:, column] = [node.op_type in device.unsupported for node in problem.nodes]
    for pattern, name in cluster.pins.items():
        barred[_matching(problem, pattern)] |= np.arange(len(cluster)) != cluster.index(name)
    together = tuple(
        tuple(node for pattern in patterns for node in _matching(problem, pattern))
        for patterns in cluster.colocate
    )
    return replace(
        problem,
        cluster=replace(cluster, pins={}, colocate=()),
        colocated=problem.colocated + together,
        workloads=tuple(
            replace(work, times=np.where(barred, np.inf, work.times)) for work in problem.workloads
        ),
    )


def _matching(problem: PlacementProblem, pattern: str) -> list[int]:
    names = [node.name for node in problem.nodes]
    if pattern in names:
        return [names.index(pattern)]
    if matches := [index for index, name in enumerate(names) if fnmatchcase(name, pattern)]:
        return matches
    raise InputError(unknown_name("node or node pattern", pattern, names))


def _op_types(operator: Operator) -> set[str]:
    inner = (_op_types(step) for body in operator.bodies for step in body.operators)
    return {operator.op_type}.union(*inner)


def _tensors(graph: Graph, operators: list[Operator]) -> tuple[Tensor, ...]:
    producers = {name: index for index, op in enumerate(operators) for name in op.writes}
    readers: dict[str, set[int]] = defaultdict(set)
    for index, operator in enumerate(operators):
        for name in operator.reads:
            readers[graph.values[name].storage or name].add(index)
    outputs = set(graph.outputs) & producers.keys()
    return tuple(
        Tensor(
            name,
            producers.get(name),
            tuple(sorted(readers[name])),
            resident=graph.values[name].storage is not None,
            is_output=name in outputs,
        )
        for name in dict.fromkeys([*producers, *readers])
    )
