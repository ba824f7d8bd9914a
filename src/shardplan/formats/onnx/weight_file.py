"""One external data file for all parts of a device, which holds each weight once."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from shardplan.formats.onnx.external import initializers, replace_in_attributes
from shardplan.formats.onnx.protobuf import serialised

_SMALL_BYTES = 1024
"""Smaller tensors stay in their part, since shape inference cannot read external ones."""

_ALIGNMENT = 64


class WeightFile:
    """ONNX Runtime maps external data into memory, but copies what a model holds itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[bytes, int] = {}

    def save(self, part: ir.Model, name: str) -> None:
        """Writes `part` beside this file, and moves its weights here."""
        replace_in_attributes(part, lambda t: ir.tensor(t.numpy().copy(), name=t.name))
        LiftConstantsToInitializersPass(size_limit=_SMALL_BYTES)(part)
        _fold_transposes(part.graph)
        for value in initializers(part):
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                value.const_value = self._stored(value.const_value, str(value.name))
        self._path.with_name(name).write_bytes(serialised(part))

    def _stored(self, tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
        if tensor.nbytes < _SMALL_BYTES:
            is_external = isinstance(tensor, ir.ExternalTensor)
            return ir.tensor(tensor.numpy().copy(), name=name) if is_external else tensor
        content = tensor.tobytes()
        digest = hashlib.sha256(content).digest()
        if digest not in self._offsets:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._offsets[digest] = file.tell()
                file.write(content)
        shape = ir.Shape(tensor.shape.numpy())
        offset = self._offsets[digest]
        return ir.ExternalTensor(
            self._path.name, offset, len(content), tensor.dtype, shape=shape, name=name
        )


def _fold_transposes(graph: ir.Graph) -> None:
    """Stores a transposed weight as it is read, or ONNX Runtime would hold it twice."""
    for node in [node for node in graph if node.op_type in ("Transpose", "Identity")]:
        weight, view = node.inputs[0], node.outputs[0]
        if not weight or not weight.is_initializer() or node.domain or view.is_graph_output():
            continue
        tensor = weight.const_value
        if tensor is None or tensor.dtype is ir.DataType.STRING or tensor.nbytes < _SMALL_BYTES:
            continue
        dims = range(len(tensor.shape))
        default = dims[::-1] if node.op_type == "Transpose" else dims
        order = tuple(node.attributes.get_ints("perm", default))
        shape = ir.Shape([tensor.shape.numpy()[dim] for dim in order])
        content = ir.LazyTensor(partial(_transposed, tensor, order), tensor.dtype, shape)
        folded = ir.val(view.name, tensor.dtype, shape, const_value=content)
        view.replace_all_uses_with(folded)
        graph.remove(node, safe=True)
        graph.register_initializer(folded)
        if not weight.uses() and not weight.is_graph_output() and not weight.is_graph_input():
            del graph.initializers[str(weight.name)]


def _transposed(tensor: ir.TensorProtocol, order: tuple[int, ...]) -> ir.TensorProtocol:
    return ir.tensor(np.ascontiguousarray(tensor.numpy().transpose(order)))
