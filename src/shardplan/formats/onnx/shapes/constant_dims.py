"""Which dims of a model's tensors are the same whatever the sizes of its inputs."""

from contextlib import suppress

import onnx_ir as ir
import onnx_shape_inference as library

from shardplan.formats.onnx.dims import declared_dims
from shardplan.formats.onnx.nodes import subgraphs
from shardplan.formats.onnx.shapes.inference import Shapes
from shardplan.formats.onnx.shapes.info import Dims, from_value
from shardplan.formats.onnx.shapes.one_node import infer_in_place, shape_inputs


def constant_dims(shapes: Shapes) -> dict[ir.Value, Dims | None]:
    """For each output of a node, its shape with None for every dim that is not proven constant.

    Symbolic inference gives the proof. It is told each tensor's rank from `shapes`, so that it
    can go on where it would lose track, and its sizes count only where `shapes` agrees.
    """
    model = shapes.model
    graph = model.graph.clone()
    context = library.ShapeInferenceContext(graph.opset_imports, policy="refine")
    for number, value in enumerate(graph.inputs):
        if value.shape is not None and not value.is_initializer():
            dims = enumerate(declared_dims(value))
            value.shape = ir.Shape(d if isinstance(d, int) else f"d{number}_{i}" for i, d in dims)
    for value in graph.initializers.values():
        if (tensor := value.const_value) is not None:
            value.shape, value.dtype = ir.Shape(tensor.shape.numpy()), tensor.dtype
    found: dict[ir.Value, Dims | None] = {}
    for node, twin in zip(model.graph, graph, strict=True):
        for value, output in zip(node.outputs, twin.outputs, strict=True):
            info = shapes[value]
            is_ranked = (
                info.shape is not None and info.is_tensor and not _rank_may_vary(shapes, node)
            )
            info.declare(output, (None,) * len(info.sizes) if is_ranked else None)
            context.name_anonymous_dims(output)
        if not subgraphs(node) and not _would_guess(shapes, node):
            with suppress(Exception):  # Its outputs then stay dynamic, which is always safe.
                infer_in_place(context, twin)
        for value, output in zip(node.outputs, twin.outputs, strict=True):
            found[value] = _agreed(from_value(output).shape, shapes[value].shape)
            if not shapes[value].is_tensor or _rank_may_vary(shapes, node):
                found[value] = None
    return found


def declare_scan_outputs(shapes: Shapes) -> None:
    """Gives the outputs of each `Scan` body a rank, which ONNX Runtime needs.

    It infers them in a whole model, but may fail to in a part, where constants arrive as inputs.
    """
    scans = (node for node in shapes.model.graph.all_nodes() if node.op_type == "Scan")
    for value in (value for node in scans for body in subgraphs(node) for value in body.outputs):
        if value.shape is None and shapes[value].shape is not None:
            shapes[value].declare(value, (None,) * len(shapes[value].sizes))


def _would_guess(shapes: Shapes, node: ir.Node) -> bool:
    return not all(shapes[node.inputs[at]].is_constant for at in shape_inputs(node))


def _rank_may_vary(shapes: Shapes, node: ir.Node) -> bool:
    """An `If` may give another rank from a branch that these shapes do not take."""
    if node.op_type != "If":
        return False
    ranks = {
        tuple(None if (shape := shapes[value].shape) is None else len(shape) for value in b.outputs)
        for b in subgraphs(node)
    }
    return len(ranks) > 1


def _agreed(proven: Dims | None, planned: Dims | None) -> Dims | None:
    if planned is None or proven is None or len(proven) != len(planned):
        return None if planned is None else (None,) * len(planned)
    return tuple(a if a == b else None for a, b in zip(proven, planned, strict=True))
