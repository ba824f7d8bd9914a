"""Questions about one node of an ONNX graph."""

from collections import Counter

import onnx_ir as ir

from shardplan.model.operators.graph import RANDOM_OPERATORS


def unique_names(graph: ir.Graph) -> dict[ir.Node, str]:
    """A name for each node: its own or, if that is missing or taken, one from its first output."""
    counts = Counter(node.name for node in graph)
    return {
        node: node.name
        if node.name and counts[node.name] == 1
        else f"{node.name or node.op_type}:{next((v.name for v in node.outputs if v.name), '')}"
        for node in graph
    }


def positions(graph: ir.Graph) -> dict[ir.Node, int]:
    """ONNX Runtime's node indices: file order without the Constant nodes."""
    return {node: i for i, node in enumerate(n for n in graph if n.op_type != "Constant")}


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs in a node's attributes, such as an If's branches."""
    attributes = node.attributes.values()
    return [attr.as_graph() for attr in attributes if attr.type is ir.AttributeType.GRAPH]


def captures(node: ir.Node) -> list[ir.Value]:
    """The values that a node's subgraphs take from outside."""
    found: dict[ir.Value, None] = {}
    for body in subgraphs(node):
        local = {*body.inputs, *body.initializers.values(), *(v for n in body for v in n.outputs)}
        used = [*(value for inner in body for value in needs(inner)), *body.outputs]
        found |= dict.fromkeys(value for value in used if value not in local)
    return list(found)


def needs(node: ir.Node) -> list[ir.Value]:
    """Every value that must exist before the node runs."""
    return [value for value in node.inputs if value is not None] + captures(node)


def is_random(node: ir.Node) -> bool:
    """Whether equal inputs can give different outputs."""
    if node.op_type == "Dropout":
        return any(node.inputs[2:])
    return node.op_type in RANDOM_OPERATORS
