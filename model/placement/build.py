"""Turns an operator graph and a cluster into a placement problem."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np

from shardplan.model.cluster import Cluster
from shardplan.model.errors import InputError, unknown_name
from shardplan.model.graph import Graph, Operator
from shardplan.model.placement.problem import (
    Floats,
    Ints,
    Memory,
    Node,
    PlacementProblem,
    Tensor,
    Workload,
)
from shardplan.model.work import Work, operator_work

MeasuredTimes = Mapping[str, Mapping[str, float]]
"""Seconds by device kind, then by operator name."""


@dataclass(frozen=True)
class Case:
    """A model under one set of shapes, with the name and weight of the workload that it becomes."""

    graph: Graph
    measured: MeasuredTimes = field(default_factory=dict)
    name: str = "default"
    weight: float = 1.0

    @property
    def operators(self) -> list[Operator]:
        """Those that need a device."""
        return [operator for operator in self.graph.operators if not operator.folded]


def from_cases(cases: Sequence[Case], cluster: Cluster) -> PlacementProblem:
    """One node per operator that runs, and one workload per case.

    A cache is memory that its writer holds, at its largest size in any case. All nodes that touch
    it share a device, so it is never sent.
    """
    graph, operators = cases[0].graph, cases[0].operators
    tensors = _tensors(graph, operators)
    held = np.max([_cache_sizes(case) for case in cases], axis=0)
    return PlacementProblem(
        cluster,
        tuple(Node(operator.name, operator.op_type) for operator in operators),
        tensors,
        tuple(_workload(case, cluster, tensors, held) for case in cases),
        colocated=_cache_users(graph, operators),
        io_device=next((d for d, device in enumerate(cluster.devices) if device.is_cpu), None),
    )


def with_accounting(problem: PlacementProblem, charges: Mapping[str, int]) -> PlacementProblem:
    """Counts memory as a fixed charge per node that includes its weights, as ONNX Runtime does.

    A node without a charge gets ONNX Runtime's estimate, so that it never counts as zero.
    """
    workloads = []
    kept = [index for index, tensor in enumerate(problem.tensors) if not tensor.resident]
    for workload in problem.workloads:
        estimates = zip(problem.nodes, estimated_charges(problem, workload), strict=True)
        held = np.array([charges.get(node.name, estimate) for node, estimate in estimates])
        held += workload.held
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


def _workload(case: Case, cluster: Cluster, tensors: Sequence[Tensor], held: Ints) -> Workload:
    values, presents = case.graph.values, set(case.graph.caches.values())
    works = [operator_work(operator, values) for operator in case.operators]
    sizes = [0 if tensor.name in presents else values[tensor.name].num_bytes for tensor in tensors]
    return Workload(
        _times(case, works, cluster),
        np.array(sizes, dtype=np.int64),
        held,
        np.array([work.scratch for work in works], dtype=np.int64),
        name=case.name,
        weight=case.weight,
    )


def _times(case: Case, works: list[Work], cluster: Cluster) -> Floats:
    """Measured where possible, and otherwise predicted."""
    operators = case.operators
    times = np.empty((len(operators), len(cluster)))
    for column, device in enumerate(cluster.devices):
        known = case.measured.get(device.kind, {})
        times[:, column] = [
            known[operator.name] if operator.name in known else work.time(device)
            for operator, work in zip(operators, works, strict=True)
        ]
        if device.unsupported:
            times[[bool(o.op_types & device.unsupported) for o in operators], column] = np.inf
    return times


def _tensors(graph: Graph, operators: list[Operator]) -> tuple[Tensor, ...]:
    producers = {name: index for index, op in enumerate(operators) for name in op.writes}
    readers: dict[str, set[int]] = defaultdict(set)
    for index, operator in enumerate(operators):
        for name in operator.reads:
            readers[graph.values[name].storage or name].add(index)
    outputs = (set(graph.outputs) - set(graph.caches.values())) & producers.keys()
    return tuple(
        Tensor(
            name,
            producers.get(name),
            tuple(sorted(readers[name])),
            resident=graph.values[name].storage is not None,
            is_output=name in outputs,
        )
        for name in dict.fromkeys([*producers, *readers])
        if name not in graph.caches
    )


def _cache_sizes(case: Case) -> list[int]:
    """Bytes per node. The caller keeps the past until a run ends, so a copy doubles the cache."""
    values, past_of = case.graph.values, {new: old for old, new in case.graph.caches.items()}
    return [
        sum(
            values[name].num_bytes + (0 if operator.in_place else values[past_of[name]].num_bytes)
            for name in operator.writes
            if name in past_of
        )
        for operator in case.operators
    ]


def _cache_users(graph: Graph, operators: list[Operator]) -> tuple[tuple[int, ...], ...]:
    """For each cache that several nodes touch, those nodes."""
    cache_of = {name: past for past, present in graph.caches.items() for name in (past, present)}
    users: dict[str, set[int]] = defaultdict(set)
    for index, operator in enumerate(operators):
        for name in operator.reads + operator.writes:
            if name in cache_of:
                users[cache_of[name]].add(index)
    return tuple(tuple(sorted(nodes)) for nodes in users.values() if len(nodes) > 1)
