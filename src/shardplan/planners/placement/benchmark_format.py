"""Instances and splits of the placement benchmark of Tarnawski et al., NeurIPS 2020."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt
from pydantic.alias_generators import to_camel

from shardplan.formats.quantities import MAX_BYTES
from shardplan.formats.schema import validate
from shardplan.model.errors import InputError
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.hardware.device import CPU, Device
from shardplan.model.placement.problem import MAX_DEVICES, Objective, Placement, PlacementProblem
from shardplan.model.placement.timing import device_loads, workload_cost
from shardplan.planners.placement.json_format import decode_problem


class _Published(BaseModel):
    """The published files carry further keys that mean nothing, so unknown keys pass."""

    model_config = ConfigDict(alias_generator=to_camel, allow_inf_nan=False)


class _Node(_Published):
    id: int
    fpga_latency: NonNegativeFloat
    cpu_latency: NonNegativeFloat
    size: float = Field(default=0, ge=0, le=MAX_BYTES)
    supported_on_fpga: bool
    is_backward_node: bool = False
    color_class: int | None = None


class _Edge(_Published):
    source_id: int
    dest_id: int
    cost: NonNegativeFloat


class _Instance(_Published):
    accelerators: NonNegativeInt = Field(alias="maxFPGAs", le=MAX_DEVICES)
    cpus: NonNegativeInt = Field(alias="maxCPUs", le=MAX_DEVICES)
    memory: NonNegativeFloat = Field(alias="maxSizePerFPGA")
    nodes: list[_Node] = Field(min_length=1)
    edges: list[_Edge]


class _Part(_Published):
    nodes: list[int]


class _Split(_Published):
    fpgas: list[_Part]
    cpus: list[_Part] = Field(default_factory=list)


def is_instance(document: Any) -> bool:
    return isinstance(document, dict) and bool(document.keys() & {"maxFPGAs", "maxSizePerFPGA"})


def is_split(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("fpgas"), list)


def decode_instance(
    document: Any, objective: Objective | None, cluster: Cluster | None = None
) -> PlacementProblem:
    """The objective is throughput unless given. `cluster` replaces the instance's devices."""
    instance = validate(_Instance, document)
    objective = objective or Objective.THROUGHPUT
    cluster = cluster or _cluster(instance, objective)
    classes: dict[int, list[str]] = {}
    for node in instance.nodes:
        if node.color_class is not None:
            classes.setdefault(node.color_class, []).append(str(node.id))
    problem = {
        "objective": objective,
        "transfers": "staged",
        "memory_model": "resident",
        "tasks": "visit",
        "unit": "",
        "nodes": [
            {
                "name": str(node.id),
                "time": {
                    CPU: node.cpu_latency,
                    "*": node.fpga_latency if node.supported_on_fpga else None,
                },
                "memory": math.ceil(node.size),
                "backward": node.is_backward_node,
            }
            for node in instance.nodes
        ],
        "tensors": _tensors(instance.edges),
        "colocate": [members for members in classes.values() if len(members) > 1],
    }
    return decode_problem(problem, cluster)


def encode_split(problem: PlacementProblem, placement: Placement) -> dict[str, Any]:
    ids = []
    for node in problem.nodes:
        try:
            ids.append(int(node.name))
        except ValueError:
            raise InputError(f"a split needs integer node ids, not {node.name!r}") from None
    workload = problem.workloads[0]
    split: dict[str, Any] = {"fpgas": [], "cpus": []}
    for device, load in enumerate(device_loads(problem, workload, placement).tolist()):
        nodes = sorted(id for id, home in zip(ids, placement, strict=True) if home == device)
        kind = "cpus" if problem.cluster.devices[device].is_cpu else "fpgas"
        split[kind].append({"load": load, "nodes": nodes})
    value = "maxLoad" if problem.objective is Objective.THROUGHPUT else "totalLatency"
    return split | {value: workload_cost(problem, workload, placement)}


def decode_split(problem: PlacementProblem, document: Any) -> dict[str, str]:
    """Device name by node name, for the nodes that the split lists."""
    split = validate(_Split, document)
    homes: dict[str, str] = {}
    for kind, is_cpu, listed in (("accelerators", False, split.fpgas), ("CPUs", True, split.cpus)):
        names = [device.name for device in problem.cluster.devices if device.is_cpu == is_cpu]
        parts = [part.nodes for part in listed if part.nodes]
        if is_cpu and problem.pools:
            parts = [[node for part in parts for node in part]]
        if len(parts) > len(names):
            raise InputError(f"the split uses {len(parts)} {kind}, but there are {len(names)}")
        for name, part in zip(names, parts, strict=False):
            for node in map(str, part):
                if node in homes:
                    raise InputError(f"node {node} is listed twice")
                homes[node] = name
    return homes


def _cluster(instance: _Instance, objective: Objective) -> Cluster:
    memory = min(math.floor(instance.memory), MAX_BYTES)
    accelerators = [Device(f"fpga:{i}", memory=memory) for i in range(instance.accelerators)]
    # For latency the CPUs are one pool of unlimited cores, whatever the file says.
    cores = 1 if objective is Objective.LATENCY else instance.cpus
    return Cluster((*accelerators, *(Device(f"cpu:{i}", CPU) for i in range(cores))))


def _tensors(edges: list[_Edge]) -> list[dict[str, Any]]:
    """One tensor for each node that has readers."""
    tensors: dict[str, dict[str, Any]] = {}
    for edge in edges:
        name = str(edge.source_id)
        tensor = tensors.setdefault(
            name, {"name": name, "producer": name, "readers": [], "size": 0, "copy_time": edge.cost}
        )
        if abs(tensor["copy_time"] - edge.cost) > 1e-6:
            raise InputError(f"the edges from node {name} have different costs")
        tensor["readers"].append(str(edge.dest_id))
    return list(tensors.values())
