"""A placement, in terms of the nodes of the ONNX model that it was made for."""

import onnx_ir as ir

from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.errors import InputError
from shardplan.model.placement.problem import PlacementProblem
from shardplan.model.result import Source


def open_placed(source: Source, problem: PlacementProblem) -> OnnxModel:
    """The model with its weights, read so that it has the problem's nodes."""
    model = OnnxModel(source.path, planned=[node.name for node in problem.nodes])
    model.require_weights()
    return model


def placed_nodes(model: OnnxModel, problem: PlacementProblem) -> list[tuple[OnnxModel, ir.Node]]:
    """Each of the problem's nodes, with the model or the branch that it belongs to."""
    nodes = {
        name: (branch, node)
        for branch in model.branches.values()
        for node, name in branch.names.items()
    }
    if unknown := [node.name for node in problem.nodes if node.name not in nodes]:
        raise InputError(f"{model.path} has no node {unknown[0]!r}")
    return [nodes[node.name] for node in problem.nodes]
