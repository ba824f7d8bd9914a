"""Reading and writing ONNX files, including what onnx-ir cannot hold: maps and sparse weights."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from shardplan.formats.onnx.external import initializers, replace_in_attributes
from shardplan.model.errors import InputError

MAX_NODES = 200_000
_MAX_MODEL_BYTES = 2**31
"""The most that protobuf reads. Larger models keep their weights in other files."""

_INLINE_LIMIT = 2**30

MAP_TYPE = "shardplan.map_type"
"""The metadata key under which a value carries a type that holds maps, as protobuf text."""


def load_model(path: Path) -> ir.Model:
    """A model without its external data. Sparse weights become dense when they are first read."""
    if path.stat().st_size >= _MAX_MODEL_BYTES:
        raise InputError("larger than ONNX's limit of 2 GiB; save its weights as external data")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError("not an ONNX model, or a truncated one") from error
    if len(proto.graph.node) > MAX_NODES:
        raise InputError(f"a model may have {MAX_NODES:,} nodes, not {len(proto.graph.node):,}")
    for owner in (proto, *proto.functions):
        for opset in owner.opset_import:
            if opset.domain == "ai.onnx":
                opset.domain = ""
    sparse: dict[str, onnx.SparseTensorProto] = {}
    for graph in list(_graphs(proto.graph)):
        _set_maps_aside(graph)
        _set_sparse_weights_aside(graph, sparse)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"not a valid ONNX model: {cause!s:.200}") from error
    for value in initializers(model) if sparse else ():
        if (stub := value.const_value) is not None and stub.doc_string in sparse:
            dense = partial(_dense, sparse[stub.doc_string])
            value.const_value = ir.LazyTensor(
                dense, stub.dtype, ir.Shape(stub.shape.numpy()), cache=True, name=value.name
            )
    return model


def save_model(model: ir.Model, path: Path) -> None:
    """Saves a model, with a data file beside it if its weights are external or large."""
    replace_in_attributes(model, lambda tensor: ir.tensor(tensor.numpy().copy(), name=tensor.name))
    tensors = [value.const_value for value in initializers(model) if value.const_value is not None]
    large = sum(tensor.nbytes for tensor in tensors) > _INLINE_LIMIT
    if large or any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        path.write_bytes(_with_maps(proto).SerializeToString())
    else:
        path.write_bytes(serialised(model))


def serialised(model: ir.Model) -> bytes:
    """The content of an ONNX file, for a model whose weights are all in memory."""
    content: bytes = _with_maps(ir.serde.serialize_model(model)).SerializeToString()
    return content


def holds_maps(type: onnx.TypeProto) -> bool:
    """Whether a type is a map, or a sequence or an optional of maps."""
    kind = type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return holds_maps(getattr(type, kind).elem_type)
    return bool(kind == "map_type")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _set_maps_aside(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        if holds_maps(value.type):
            value.metadata_props.add(key=MAP_TYPE, value=text_format.MessageToString(value.type))
            value.ClearField("type")


def _with_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    for graph in _graphs(proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for entry in [entry for entry in value.metadata_props if entry.key == MAP_TYPE]:
                value.type.CopyFrom(text_format.Parse(entry.value, onnx.TypeProto()))
                value.metadata_props.remove(entry)
    return proto


def _set_sparse_weights_aside(
    graph: onnx.GraphProto, sparse: dict[str, onnx.SparseTensorProto]
) -> None:
    """Leaves an initializer without data for each, whose doc string is its key in `sparse`."""
    found = [(weight.values.name, weight) for weight in graph.sparse_initializer]
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        if node.output and node.attribute and node.attribute[0].name == "sparse_value":
            found.append((node.output[0], node.attribute[0].sparse_tensor))
            graph.node.remove(node)
    for name, weight in found:
        if onnx.TensorProto.EXTERNAL in (weight.values.data_location, weight.indices.data_location):
            raise InputError(f"sparse weight {name!r} is external data; store it in the model")
        key = f"shardplan sparse weight {len(sparse)}"
        sparse[key] = weight
        graph.initializer.add(
            name=name, dims=weight.dims, data_type=weight.values.data_type, doc_string=key
        )
    graph.ClearField("sparse_initializer")


def _dense(weight: onnx.SparseTensorProto) -> ir.TensorProtocol:
    try:
        values = onnx.numpy_helper.to_array(weight.values)
        indices = onnx.numpy_helper.to_array(weight.indices)
        dense = np.zeros(tuple(weight.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise InputError(f"sparse weight {weight.values.name!r} is damaged: {error}") from error
    return ir.tensor(dense)
