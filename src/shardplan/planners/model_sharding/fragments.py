"""Writes a stretch of one device's instructions as an ONNX model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.onnx.shapes.constant_dims import declare_scan_outputs
from shardplan.formats.onnx.shapes.inference import Shapes
from shardplan.model.model_sharding.program import Compute, Cut, Rearrange
from shardplan.model.operators.graph import Operator, Value
from shardplan.planners.model_sharding.weights import listed_array

Local = Compute | Cut | Rearrange
"""An instruction that needs no other device."""

_TO_THE_END = 2**63 - 1


class Fragments:
    """Builds models from the operators of one model."""

    def __init__(self, shapes: Shapes) -> None:
        declare_scan_outputs(shapes)
        self._model = shapes.model
        self._nodes = {name: node for node, name in self._model.names.items()}
        made = (value for node in self._model.graph for value in node.outputs)
        self._infos = {value.name: shapes[value] for value in (*self._model.graph.inputs, *made)}

    def build(
        self,
        instructions: Iterable[Local],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        stored: Mapping[str, NDArray[Any]],
    ) -> ir.Model:
        """A model that takes `inputs`, has `stored` as its weights, and gives `outputs`."""
        opsets = self._model.graph.opset_imports
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(opsets), name="shard")
        graph.inputs.extend(map(self._declared, inputs))
        values = {"": None, **{value.name: value for value in graph.inputs}}

        def store(name: str, array: NDArray[Any]) -> None:
            values[name] = weight = ir.val(name, const_value=ir.tensor(array, name=name))
            graph.register_initializer(weight)

        for name, array in stored.items():
            store(name, array)
        for instruction in instructions:
            operator, known, constants = as_compute(instruction, opsets.get("", 0))
            for constant in constants:
                if constant.name not in values:
                    store(constant.name, listed_array(constant))
            results = [self._declared(known[name]) for name in operator.outputs]
            operands = [values[name] for name in operator.inputs]
            graph.append(self._node(operator, operands, results))
            values |= {result.name: result for result in results if result.name}
        graph.outputs.extend(filter(None, (values[value.name] for value in outputs)))
        return ir.Model(
            graph,
            ir_version=max(4, self._model.ir.ir_version),  # Before 4, weights had to be inputs.
            producer_name="shardplan",
            functions=list(self._model.ir.functions.values()),
        )

    def _declared(self, value: Value) -> ir.Value:
        if not value.divisible and value.name in self._infos:
            info = self._infos[value.name]
            is_fixed = info.is_exact and not info.is_sequence and not value.varying
            return info.declare(ir.Value(name=value.name), info.shape if is_fixed else None)
        shape = ir.Shape(None if value.varies(d) else size for d, size in enumerate(value.shape))
        return ir.val(value.name, ir.DataType.from_numpy(np.dtype(value.dtype)), shape)

    def _node(
        self, operator: Operator, operands: list[ir.Value | None], results: list[ir.Value]
    ) -> ir.Node:
        """An operator of the model keeps its attributes, of which rewrites change only integers."""
        original = self._nodes.get(operator.name)
        changed = {k: v for k, v in operator.attributes.items() if not original or type(v) is int}
        attributes = {**(original.attributes if original else {}), **changed}
        return ir.node(
            operator.op_type,
            operands,
            attributes,
            domain=operator.domain,
            overload=original.overload if original else "",
            outputs=results,
            name=operator.name or results[0].name,
        )


def as_compute(instruction: Local, opset: int) -> Compute:
    """A view as the operator that copies it."""
    if isinstance(instruction, Compute):
        return instruction
    source, result = instruction.source, instruction.result
    if isinstance(instruction, Cut):
        starts, ends = zip(*instruction.box, strict=True)
        ends = tuple(_TO_THE_END if source.varies(dim) else end for dim, end in enumerate(ends))
        op_type, lists, as_inputs = "Slice", {"starts": starts, "ends": ends}, opset >= 10
    elif instruction.order:
        op_type, lists, as_inputs = "Transpose", {"perm": instruction.order}, False
    else:
        op_type, lists, as_inputs = "Reshape", {"shape": result.shape}, True
    constants = tuple(
        Value(f"{result.name}#{key}", "int64", 64, (len(integers),), integers=integers)
        for key, integers in lists.items()
        if as_inputs
    )
    inputs = tuple(value.name for value in (source, *constants))
    operator = Operator("", op_type, inputs, (result.name,), {} if as_inputs else lists)
    return Compute(operator, {source.name: source, result.name: result}, constants)
