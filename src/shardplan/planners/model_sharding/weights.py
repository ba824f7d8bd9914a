"""The contents of a model's weights and constants."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.shapes.one_node import NodeEvaluator
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import index
from shardplan.model.model_sharding.dataflow import Dataflow
from shardplan.model.model_sharding.program import Share
from shardplan.model.operators.graph import VIEW_OPERATORS, Value


class Weights:
    """Cuts tiles from stored tensors. External data is read only where a tile lies."""

    def __init__(self, model: OnnxModel, flow: Dataflow) -> None:
        model.require_weights()
        self._flow = flow
        self._evaluator = NodeEvaluator(model.ir)
        self._stored = {str(value.name): value for value in model.storage}

    def __contains__(self, value: Value) -> bool:
        """False for the weights inside a subgraph, which travel with their operator."""
        return value.integers is not None or value.name in self._stored

    def tile(self, share: Share) -> NDArray[Any]:
        return np.array(self._whole(share.whole)[index(share.box)], order="C")

    def _whole(self, value: Value) -> NDArray[Any]:
        return self._content(self._stored[value.name]) if value.storage else listed_array(value)

    def _content(self, weight: ir.Value) -> NDArray[Any]:
        """Views and fills take no memory here. Any other folded node is run."""
        node, value = weight.producer(), self._flow.graph.values[str(weight.name)]
        if node is None or node.op_type == "Constant":
            if (tensor := ir.convenience.get_const_tensor(weight)) is None:
                raise InputError(f"the weight {weight.name!r} has no data")
            return tensor.numpy()
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value", ir.tensor(np.zeros(1, np.float32)))
            return np.broadcast_to(fill.numpy().reshape(()), value.shape)
        given = {at: self._content(source) for at, source in enumerate(node.inputs) if source}
        if node.op_type == "Transpose":
            return given[0].transpose(node.attributes.get_ints("perm"))
        if node.op_type in VIEW_OPERATORS:
            return given[0].reshape(value.shape)
        result: NDArray[Any] = self._evaluator.run(node, given)[weight.index() or 0]
        return result


def listed_array(value: Value) -> NDArray[Any]:
    """A tensor whose elements are known integers."""
    return np.array(value.integers, value.dtype).reshape(value.shape)
