"""Placement problems to and from networkx graphs."""

from typing import Any

import networkx as nx

from shardplan.model.errors import InputError
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.placement.problem import PlacementProblem
from shardplan.planners.placement.json_format import (
    NodeSchema,
    ProblemSchema,
    decode_problem,
    encode_problem,
)


def from_networkx(graph: nx.DiGraph, cluster: Cluster | None = None) -> PlacementProblem:
    """Reads a directed graph whose attributes are the keys of the problem JSON.

    A node needs `time`, and an edge `size`. Edges that leave one node with the same `tensor`
    name, or with no name and equal sizes, carry one tensor. Other attributes are ignored.
    """
    if not graph.is_directed():
        raise InputError("the graph must be directed")
    nodes = []
    for name, data in graph.nodes(data=True):
        if "time" not in data:
            raise InputError(f"node {name!r} needs a `time` attribute")
        nodes.append(_only(data, NodeSchema) | {"name": str(name)})
    tensors: dict[str, dict[str, Any]] = {}
    for source, target, data in graph.edges(data=True):
        if "size" not in data:
            raise InputError(f"the edge from {source!r} to {target!r} needs a `size` attribute")
        name = str(data.get("tensor", f"{source}:{data['size']}"))
        tensor: dict[str, Any] = {"name": name, "producer": str(source)}
        tensor.update((key, data[key]) for key in ("size", "copy_time", "output") if key in data)
        readers = tensors.setdefault(name, tensor | {"readers": []})["readers"]
        if tensors[name] != tensor | {"readers": readers}:
            raise InputError(f"the edges that carry tensor {name!r} disagree about it")
        readers.append(str(target))
    document = _only(graph.graph, ProblemSchema)
    edgeless = document.get("tensors", [])
    return decode_problem(
        document | {"nodes": nodes, "tensors": [*tensors.values(), *edgeless]}, cluster
    )


def to_networkx(problem: PlacementProblem) -> nx.MultiDiGraph:
    """One edge per tensor and reader. Weights, inputs and the rest become graph attributes."""
    document = encode_problem(problem)
    graph = nx.MultiDiGraph()
    graph.add_nodes_from((node.pop("name"), node) for node in document.pop("nodes"))
    edgeless = []
    for tensor in document["tensors"]:
        if "producer" in tensor and tensor["readers"]:
            source, readers, name = (
                tensor.pop("producer"),
                tensor.pop("readers"),
                tensor.pop("name"),
            )
            graph.add_edges_from((source, reader, tensor | {"tensor": name}) for reader in readers)
        else:
            edgeless.append(tensor)
    graph.graph.update(document, tensors=edgeless)
    return graph


def _only(attributes: dict[str, Any], schema: type[NodeSchema | ProblemSchema]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key in schema.model_fields}
