"""Shape inference by abstract interpretation.

The nodes are visited in order, as in a run, but each value is only an `Info`. Where an output's
shape depends on an input's content, as with `Reshape`, that content is computed on demand by
running the nodes that lead to it, starting from constants and from the shapes found so far. So it
does not matter how an exporter spells its shape arithmetic, and no weight is read otherwise.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.files import reading
from shardplan.formats.onnx.dims import input_shapes, size_of
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.nodes import is_random
from shardplan.formats.onnx.shapes.control_flow import ControlFlow, Operand
from shardplan.formats.onnx.shapes.info import Info, from_tensor, from_value
from shardplan.formats.onnx.shapes.one_node import NodeEvaluator, shape_inputs
from shardplan.formats.onnx.shapes.sequences import sequence_output
from shardplan.model.errors import InputError

_SMALL = 64
"""Integer tensors of up to this many elements are taken to describe shapes."""

_MAX_COMPUTED, _MAX_EXTERNAL = 2**26, 2**16
"""The most elements that a tensor may have to be computed, or read from external data."""

_MEASURING = ("Shape", "Size", "SequenceLength")
_SHAPE_PRESERVING = re.compile(r"Identity|Cast(Like)?|Sqrt|Log|Exp|Neg|Abs|Not|Relu|Sigmoid|Tanh")
_UNKNOWN = Info()


class Shapes:
    """What is known of every value of a model, once its dims have sizes. The model is unchanged.

    Parameters
    ----------
    use_declared
        Whether declared shapes fill what inference leaves open.

    Attributes
    ----------
    bodies
        For each node with subgraphs, those that can run.
    trips
        For each loop, how often its body runs at most, or None if nothing limits that.
    """

    def __init__(self, model: OnnxModel, dims: Mapping[str, int], use_declared: bool = True):
        self.model = model
        self.infos: dict[ir.Value, Info] = {}
        self.bodies: dict[ir.Node, list[ir.Graph]] = {}
        self.trips: dict[ir.Node, int | None] = {}
        self._dims = dims
        self._use_declared = use_declared
        self._contents: dict[ir.Value, NDArray[Any] | None] = {}
        self._evaluator = NodeEvaluator(model.ir)
        self._control_flow = ControlFlow(self)
        with reading(model.path):
            shapes = input_shapes(model, dims)
            for value in model.inputs:
                info = from_value(value)
                is_shaped = value.shape is not None or info.is_tensor
                shape = shapes[str(value.name)] if is_shaped else None
                self.bind(value, Operand(replace(info, shape=shape)))
            self.visit(model.graph)

    def __getitem__(self, value: ir.Value | None) -> Info:
        return _UNKNOWN if value is None else self.infos.get(value, _UNKNOWN)

    def declared(self, value: ir.Value) -> Info:
        """What the model says about a value, with its symbolic dims worked out."""
        if value.shape is None:
            return from_value(value)
        dims = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
        return replace(from_value(value), shape=tuple(size_of(dim, self._dims) for dim in dims))

    def integers(self, value: ir.Value) -> tuple[int, ...] | None:
        """The elements of a small integer tensor, if they are the same in every run."""
        info = self[value]
        content = self.content(value) if info.is_exact and _describes_shapes(info) else None
        return None if content is None else tuple(content.ravel().tolist())

    def content(self, value: ir.Value) -> NDArray[Any] | None:
        """A constant value's elements, or None if it is not constant or too large to compute."""
        if not self[value].is_constant:
            return None
        waiting = [value]
        while waiting:
            current = waiting[-1]
            node = current.producer()
            if current in self._contents:
                waiting.pop()
            elif self[current].num_elements > _MAX_COMPUTED:
                self._contents[current] = None
            elif node is None or node.op_type == "Constant":
                self._contents[current] = _stored_content(current)
            elif missing := [v for v in node.inputs if v and v not in self._contents]:
                waiting += missing
            else:
                self._compute(node)
        return self._contents[value]

    def operand(self, value: ir.Value | None) -> Operand:
        """A value as it passes into or out of a subgraph: with its content, if that is small."""
        info = self[value]
        is_small = value is not None and info.num_elements <= _MAX_EXTERNAL
        return Operand(info, self.content(value) if value and is_small else None)

    def bind(self, value: ir.Value, operand: Operand) -> None:
        """Sets what is known of a value, replacing what an earlier trip of a loop found."""
        self.infos[value] = replace(operand.info, is_constant=operand.content is not None)
        self._contents[value] = operand.content

    def visit(self, graph: ir.Graph) -> None:
        """Infers the values of a graph whose inputs are bound."""
        for value in graph.initializers.values():
            if value.const_value is not None:
                self.infos[value] = from_tensor(value.const_value)
        for node in graph:
            try:
                self._visit_node(node)
            except InputError:
                raise
            except (LookupError, TypeError, ValueError, ArithmeticError) as error:
                raise InputError(
                    f"{node.op_type} node {node.name or ''!r} does not suit its inputs: {error}"
                ) from error

    def _visit_node(self, node: ir.Node) -> None:
        if (results := self._control_flow.results(node)) is not None:
            for value, result in zip(node.outputs, results, strict=False):
                self.bind(value, result._replace(info=self._completed(value, result.info, node)))
            return
        inputs = [self[value] for value in node.inputs]
        if node.op_type in _MEASURING and (measured := _measure(node, inputs[0])) is not None:
            info = Info(ir.DataType.INT64, measured.shape, is_exact=inputs[0].is_exact)
            self.bind(node.outputs[0], Operand(info, measured))
            return
        given = [info for info, value in zip(inputs, node.inputs, strict=True) if value]
        is_exact = all(info.is_exact for info in given)
        is_constant = all(info.is_constant for info in given) and not is_random(node)
        for value, found in zip(node.outputs, self._outputs(node, inputs), strict=False):
            self._contents.pop(value, None)
            is_known = is_constant and found.is_tensor and found.has_shape
            if (found.is_exact, found.is_constant) != (is_exact, is_known):
                found = replace(found, is_exact=is_exact, is_constant=is_known)
            self.infos[value] = self._completed(value, found, node)

    def _outputs(self, node: ir.Node, inputs: Sequence[Info]) -> list[Info]:
        if node.op_type == "Constant":
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            return [_UNKNOWN if tensor is None else from_tensor(tensor)]
        wanted = shape_inputs(node)
        if node.domain:  # No table lists all that such an operator's shapes depend on.
            wanted += [at for at, info in enumerate(inputs) if _describes_shapes(info)]
        found = {at: self.content(value) for at in wanted if (value := node.inputs[at])}
        contents = {at: content for at, content in found.items() if content is not None}
        is_on_sequence = "Sequence" in node.op_type or any(info.is_sequence for info in inputs)
        if is_on_sequence and (output := sequence_output(node, inputs, contents)):
            return [output]
        return self._evaluator.shapes(node, inputs, contents)

    def _completed(self, value: ir.Value, info: Info, node: ir.Node) -> Info:
        """Fills what is open from the value's declaration."""
        if info.is_complete:
            return info
        witness = _with_declared_shape(value)
        declared = replace(self.declared(witness), dtype=from_value(value).dtype)
        if not self._use_declared:
            return info.filled(replace(declared, shape=None))
        # A name cannot promise the size of something that depends on data.
        is_named = witness.shape is not None and not witness.shape.is_static()
        may_vary = is_named and bool(shape_inputs(node) or node in self.bodies)
        return replace(info.filled(declared), is_exact=info.is_exact and not may_vary)

    def _compute(self, node: ir.Node) -> None:
        found = {at: self._contents[value] for at, value in enumerate(node.inputs) if value}
        contents = {at: content for at, content in found.items() if content is not None}
        results = [None] * len(node.outputs)
        if len(contents) == len(found):
            with suppress(InputError):  # Whatever needs the content is reported by name.
                results = self._evaluator.contents(node, contents)
        self._contents.update(zip(node.outputs, results, strict=True))


def _with_declared_shape(value: ir.Value) -> ir.Value:
    """The value or, if it declares no shape, one that is computed from it element by element."""
    while value.shape is None:
        readers = (node for node, position in value.uses() if position == 0 and node.outputs)
        reader = next((n for n in readers if _SHAPE_PRESERVING.fullmatch(n.op_type)), None)
        if reader is None or reader.domain:
            break
        value = reader.outputs[0]
    return value


def _describes_shapes(info: Info) -> bool:
    is_integer = info.dtype is ir.DataType.BOOL or (info.dtype and info.dtype.is_integer())
    return info.is_constant and bool(is_integer) and info.num_elements <= _SMALL


def _measure(node: ir.Node, subject: Info) -> NDArray[Any] | None:
    """The result of an operator that reads only its input's shape, if that is known."""
    if node.op_type == "SequenceLength":
        return None if subject.items is None else np.array(len(subject.items), np.int64)
    if node.op_type == "Size":
        return np.array(subject.num_elements, np.int64) if subject.has_shape else None
    if subject.shape is None:
        return None
    dims = subject.shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return None if None in dims else np.array(dims, np.int64)


def _stored_content(value: ir.Value) -> NDArray[Any] | None:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        return None
    if isinstance(tensor, ir.ExternalTensor) and (
        tensor.size > _MAX_EXTERNAL or not Path(tensor.path).is_file()
    ):
        return None
    try:
        return np.array(tensor.numpy())
    except ValueError as error:
        raise InputError(f"the data of {value.name!r} does not fit its shape") from error
