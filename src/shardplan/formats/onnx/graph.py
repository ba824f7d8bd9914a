"""Converts an ONNX model into an operator graph with known shapes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from shardplan.formats.files import reading
from shardplan.formats.onnx.model import OnnxModel, captures, positions, subgraphs
from shardplan.formats.onnx.profile import NodeRecord, Profile
from shardplan.formats.onnx.shapes import infer_shapes, known_integers
from shardplan.formats.quantities import MAX_BYTES
from shardplan.model.errors import InputError
from shardplan.model.graph import Graph, Operator, Value

_NOT_PLAIN = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSOR)


def to_graph(model: OnnxModel, dims: Mapping[str, int], profile: Profile | None = None) -> Graph:
    """Infers the model's shapes in place. Those that depend on data come from `profile`."""
    with reading(model.path):
        infer_shapes(model, dims)
        if profile and (difference := shape_difference(model, profile)):
            raise InputError(f"the profile was recorded at other input sizes: {difference}")
    return convert(model, profile)


def convert(model: OnnxModel, profile: Profile | None) -> Graph:
    """The graph of a model whose shapes are already inferred."""
    with reading(model.path):
        return _Converter(model, profile).graph()


def shape_difference(model: OnnxModel, profile: Profile) -> str | None:
    """Words the first inferred shape that the profile contradicts, if there is one."""
    telling = set(model.caches.values())
    for node, position in positions(model.graph).items():
        record = profile.find(node.name, node.op_type, position) if node.name else None
        for value, (_, shape) in zip(node.outputs, record.outputs if record else (), strict=False):
            if (
                (value.index() == 0 or value in telling)
                and value.shape is not None
                and _is_sized(value)
            ):
                inferred = list(value.shape.numpy())
                if math.prod(inferred) != math.prod(shape):
                    return (
                        f"it has {list(shape)} for {value.name!r}, but these dims give {inferred}"
                    )
    return None


class _Converter:
    def __init__(self, model: OnnxModel, profile: Profile | None) -> None:
        self._model, self._profile = model, profile

    def graph(self) -> Graph:
        model = self._model
        sources = (*model.inputs, *model.graph.initializers.values())
        values = {str(v.name): _value(v, model.storage.get(v)) for v in sources}
        records = self._records(model.graph)
        operators = []
        for node in model.order:
            values |= self._outputs(node, records.get(node), values)
            operator = self._operator(node, model.names[node], values)
            stored = [w for body in operator.bodies for w in _weights_within(body, values)]
            if stored:
                name, size = f"{operator.name}:weights", sum(w.num_bytes for w in stored)
                values[name] = Value(name, "uint8", 8, (size,), storage=name)
                operator = replace(operator, captures=(*operator.captures, name))
            operators.append(replace(operator, folded=model.is_folded(node)))
        return Graph(
            tuple(operators),
            values,
            tuple(str(value.name) for value in model.inputs),
            tuple(str(value.name) for value in model.graph.outputs),
            model.graph.opset_imports.get("", 0),
            {str(past.name): str(present.name) for past, present in model.caches.items()},
        )

    def _operator(self, node: ir.Node, name: str, values: Mapping[str, Value]) -> Operator:
        return Operator(
            name,
            node.op_type,
            tuple((value.name or "") if value else "" for value in node.inputs),
            tuple(value.name or "" for value in node.outputs),
            {
                key: _plain(attr)
                for key, attr in node.attributes.items()
                if attr.type not in _NOT_PLAIN
            },
            node.domain,
            tuple(str(value.name) for value in captures(node)),
            tuple(self._body(node, body, values) for body in subgraphs(node)),
        )

    def _body(self, owner: ir.Node, body: ir.Graph, outer: Mapping[str, Value]) -> Graph:
        values = {str(value.name): outer[str(value.name)] for value in captures(owner)}
        values |= {name: _value(value, name) for name, value in body.initializers.items()}
        fed = [outer.get(str(value.name)) if value else None for value in owner.inputs]
        for position, value in enumerate(body.inputs):
            start = fed[position] if position < len(fed) else None
            if _is_sized(value):
                values[str(value.name)] = _value(value)
            else:  # A loop-carried value that changes shape counts at its first size.
                values[str(value.name)] = replace(start or Value("", "int64", 64, ()), storage=None)
        records = self._records(body)
        never_ran = self._profile is not None and not any(records.values())
        operators = []
        for node in body:
            if never_ran and not all(_is_sized(value) for value in node.outputs if value.name):
                break  # A branch that the profiled run did not take, from here on.
            values |= self._outputs(node, records.get(node), values)
            if node.op_type == "Constant":
                name = str(node.outputs[0].name)
                values[name] = replace(values[name], storage=name)
            else:
                operators.append(self._operator(node, node.name or node.op_type, values))
        return Graph(tuple(operators), values)

    def _records(self, graph: ir.Graph) -> dict[ir.Node, NodeRecord | None]:
        if self._profile is None:
            return {}
        find = self._profile.find
        return {node: find(node.name, node.op_type, i) for node, i in positions(graph).items()}

    def _outputs(
        self, node: ir.Node, record: NodeRecord | None, values: Mapping[str, Value]
    ) -> dict[str, Value]:
        outputs = {}
        named = [value for value in node.outputs if value.name]
        seen = record.outputs if record and len(record.outputs) == len(named) else []
        for position, value in enumerate(named):
            name = str(value.name)
            if isinstance(value.type, ir.SequenceType) and any(node.inputs):
                # A sequence holds at most what it was built from.
                size = sum(values[str(v.name)].num_bytes for v in node.inputs if v)
                outputs[name] = Value(name, "uint8", 8, (size,))
                continue
            if seen and not _is_sized(value):
                element, shape = seen[position]
                value.shape = ir.Shape(shape)
                value.dtype = value.dtype or ir.DataType.__members__.get(
                    element.upper(), ir.DataType.UNDEFINED
                )
            outputs[name] = _value(value, self._model.storage.get(value))
        return outputs


def _is_sized(value: ir.Value) -> bool:
    typed = value.dtype not in (None, ir.DataType.UNDEFINED, ir.DataType.STRING)
    return (
        typed
        and value.shape is not None
        and value.shape.is_static()
        and min(value.shape.numpy(), default=0) >= 0
    )


def _value(value: ir.Value, storage: str | None = None) -> Value:
    if value.dtype is ir.DataType.STRING:
        raise InputError(f"tensor {value.name!r} holds strings, whose size is unknown")
    if value.dtype is None or value.shape is None or not _is_sized(value):
        node = value.producer()
        origin = f", from {node.op_type} node {node.name or ''!r}," if node else ""
        raise InputError(
            f"the shape of tensor {value.name!r}{origin} cannot be inferred; "
            "declare it in the model or, for `place`, record it with `shardplan profile` and "
            "pass the file as --profile"
        )
    shape = tuple(value.shape.numpy())
    if math.prod(shape) * value.dtype.bitwidth > 8 * MAX_BYTES:
        raise InputError(f"tensor {value.name!r} of shape {shape} is above the limit of 1 PiB")
    dtype = value.dtype.numpy().name
    return Value(
        str(value.name), dtype, value.dtype.bitwidth, shape, storage, known_integers(value)
    )


def _weights_within(body: Graph, outer: Mapping[str, Value]) -> list[Value]:
    own = [v for name, v in body.values.items() if v.storage and v is not outer.get(name)]
    nested = (inner for operator in body.operators for inner in operator.bodies)
    return own + [weight for inner in nested for weight in _weights_within(inner, body.values)]


def _plain(attribute: ir.Attr) -> Any:
    return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value
