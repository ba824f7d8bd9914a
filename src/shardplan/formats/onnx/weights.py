"""The contents of a model's weights and constants."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.errors import InputError
from shardplan.model.graph import Value
from shardplan.model.reshard.boxes import index
from shardplan.model.sharding.dataflow import Dataflow
from shardplan.model.sharding.program import Rearrange, Share


class Weights:
    """Cuts tiles from stored tensors. External data is read only where a tile lies."""

    def __init__(self, model: OnnxModel, flow: Dataflow) -> None:
        model.require_weights()
        self._flow = flow
        self._stored = {str(value.name): value for value in model.storage}

    def __contains__(self, value: Value) -> bool:
        """False for the weights inside a subgraph, which travel with their operator."""
        return value.integers is not None or value.name in self._stored

    def tile(self, share: Share) -> NDArray[Any]:
        return np.array(self._whole(share.whole)[index(share.box)], order="C")

    def _whole(self, value: Value) -> NDArray[Any]:
        if not value.storage:
            return listed_array(value)
        if views := self._flow.views(value.name):
            last = Rearrange.of(views[-1], views[-1].input(0), value)
            return last.apply(self._whole(last.source))
        stored = self._stored[value.name]
        if (node := stored.producer()) and node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value", ir.tensor(np.zeros(1, np.float32)))
            return np.broadcast_to(fill.numpy().reshape(()), value.shape)
        if (tensor := ir.convenience.get_const_tensor(stored)) is None:
            raise InputError(f"the weight {value.name!r} has no data")
        return tensor.numpy()


def listed_array(value: Value) -> NDArray[Any]:
    """A tensor whose elements are known integers."""
    return np.array(value.integers, value.dtype).reshape(value.shape)
