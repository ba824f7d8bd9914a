"""Shape inference through `If`, `Loop`, `Scan`, `SequenceMap` and calls of local functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.onnx.functions import body_of_call
from shardplan.formats.onnx.nodes import subgraphs
from shardplan.formats.onnx.shapes.info import Info, sequence_of
from shardplan.model.errors import InputError

if TYPE_CHECKING:
    from shardplan.formats.onnx.shapes.inference import Shapes

_MAX_VISITS = 20_000
"""A model's loops are followed trip by trip for this many nodes in all."""

_ENDLESS = 2**31
"""Exporters write a trip count above this for `while`."""


class Operand(NamedTuple):
    """A value that passes into or out of a subgraph, with its content if that is known."""

    info: Info
    content: NDArray[Any] | None = None

    @property
    def scalar(self) -> Any:
        return None if self.content is None else self.content.item()


class _Trips(NamedTuple):
    """How often a loop's body runs, what it hands on at the end, and what each trip emits."""

    number: int | None
    carried: list[Operand]
    emitted: list[Operand]
    is_exact: bool


class ControlFlow:
    """Visits subgraphs, and records in `shapes` which of them run and how often."""

    def __init__(self, shapes: "Shapes") -> None:
        self._shapes = shapes
        self._visits_left = _MAX_VISITS

    def results(self, node: ir.Node) -> list[Operand] | None:
        """What a node with subgraphs gives, or None for any other node."""
        model = self._shapes.model.ir
        if model.functions and node.op_identifier() in model.functions:
            body = body_of_call(model, node)
            self._shapes.bodies[node] = [body]
            return self._run(body, self._operands(node))
        rules = {"If": self._if, "Loop": self._loop, "Scan": self._scan, "SequenceMap": self._map}
        if node.domain or node.op_type not in rules:
            return None
        self._shapes.bodies[node] = subgraphs(node)
        return rules[node.op_type](node)

    def _operands(self, node: ir.Node) -> list[Operand]:
        return [self._shapes.operand(value) for value in node.inputs]

    def _run(self, body: ir.Graph, operands: Sequence[Operand]) -> list[Operand]:
        for value, operand in zip(body.inputs, operands, strict=False):
            self._shapes.bind(value, operand)
        self._shapes.visit(body)
        return [self._shapes.operand(value) for value in body.outputs]

    def _if(self, node: ir.Node) -> list[Operand]:
        """The branch that the condition selects or, if that is unknown, the larger outputs."""
        condition = self._shapes.operand(node.inputs[0])
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        if condition.scalar is not None:
            branches = [branches[0 if condition.scalar else 1]]
        outcomes, faults = {}, []
        for branch in branches:
            try:
                outcomes[branch] = self._run(branch, [])
            except InputError as fault:  # That branch cannot be taken at these shapes.
                faults.append(fault)
        if not outcomes:
            raise faults[0]
        self._shapes.bodies[node] = list(outcomes)
        results = [_either(options) for options in zip(*outcomes.values(), strict=True)]
        return results if condition.info.is_exact else [_inexact(result) for result in results]

    def _loop(self, node: ir.Node) -> list[Operand]:
        body = node.attributes["body"].as_graph()
        limit, condition, *carried = self._operands(node)
        most = None if limit.scalar is None or limit.scalar >= _ENDLESS else max(0, limit.scalar)
        starts = True if node.inputs[1] is None else condition.scalar
        if starts is False:
            most = 0
        trips = self._steady_trips(body, most, carried)
        carries_content = any(operand.content is not None for operand in carried)
        is_limit_known = node.inputs[0] is None or limit.scalar is not None
        if is_limit_known and (trips is None or not trips.is_exact or carries_content):
            trips = self._each_trip(body, most, carried, is_steady=trips is not None) or trips
        if trips is None:
            # Its shapes change without a known end, so the body counts at its first size.
            results = self._trip(body, 0, carried)[1:]
            unknown = [Operand(_without_shape(result.info)) for result in results]
            trips = _Trips(most, unknown[: len(carried)], unknown[len(carried) :], False)
        self._shapes.trips[node] = trips.number
        results = [*trips.carried, *(_stacked(each, trips.number, 0) for each in trips.emitted)]
        if trips.is_exact and starts is not None and limit.info.is_exact:
            return results
        kept = [a.info == b.info for a, b in zip(map(_blank, carried), results, strict=False)]
        kept += [trips.number is None] * len(trips.emitted)
        return [_blank(r) if same else _inexact(r) for r, same in zip(results, kept, strict=True)]

    def _trip(self, body: ir.Graph, number: int | None, carried: list[Operand]) -> list[Operand]:
        counter = None if number is None else np.array(number, np.int64)
        shapes = [self._shapes.declared(value).sizes for value in body.inputs[:2]]
        shapes = [shape if shape == (1,) else () for shape in shapes]
        counters = [
            Operand(Info(ir.DataType.INT64, shapes[0]), _shaped(counter, shapes[0])),
            Operand(Info(ir.DataType.BOOL, shapes[1]), np.ones(shapes[1], bool)),
        ]
        return self._run(body, [*counters, *carried])

    def _steady_trips(
        self, body: ir.Graph, most: int | None, carried: list[Operand]
    ) -> _Trips | None:
        """The trips of a loop whose shapes are the same in each, or None if they are not."""
        before = [_blank(operand) for operand in carried]
        again, *results = self._trip(body, None, before)
        after = [_blank(result) for result in results]
        inner = (self._shapes[value] for node in body for value in node.outputs if value.name)
        if after[: len(before)] != before or not all(info.is_complete for info in inner):
            return None
        is_exact = most is not None and again.scalar is True
        return _Trips(most, before, after[len(before) :], is_exact)

    def _each_trip(
        self, body: ir.Graph, most: int | None, carried: list[Operand], is_steady: bool
    ) -> _Trips | None:
        """Follows a loop trip by trip, and leaves its body's values as in the largest trip."""
        values = [*body.inputs, *(value for node in body for value in node.outputs)]
        largest: list[Info] = []
        emitted: list[Operand] = []
        count, is_exact, goes_on = 0, True, most != 0
        while goes_on:
            self._visits_left -= 1 + len(body)
            if self._visits_left < 0:
                return None
            again, *results = self._trip(body, count, carried)
            carried, emitted = results[: len(carried)], results[len(carried) :]
            infos = [self._shapes[value] for value in values]
            largest = max(
                largest, infos, key=lambda candidate: sum(info.num_bytes for info in candidate)
            )
            count += 1
            if again.scalar is None and (is_steady or most is None):
                return None
            is_exact &= again.scalar is not None
            goes_on = count != most and again.scalar is not False
        if not count:
            emitted = self._trip(body, None, carried)[1 + len(carried) :]
        self._shapes.infos.update(zip(values, largest, strict=False))
        return _Trips(count, carried, emitted, is_exact)

    def _scan(self, node: ir.Node) -> list[Operand]:
        infos = [self._shapes[value] for value in node.inputs]
        # In opset 8 the first input gives lengths, and all others have a batch axis in front.
        is_batched = self._shapes.model.graph.opset_imports[""] < 9
        if is_batched:
            batch = infos[-1].shape[0] if infos[-1].shape else None
            infos = [_without_axis(info, 0) for info in infos[1:]]
        num_states = len(infos) - node.attributes["num_scan_inputs"].as_int()
        states, scanned = infos[:num_states], infos[num_states:]
        axes = node.attributes.get_ints("scan_input_axes") or [0] * len(scanned)
        length = scanned[0].shape[axes[0]] if scanned[0].shape else None
        slices = map(_without_axis, scanned, axes)
        body = node.attributes["body"].as_graph()
        results = [_blank(r) for r in self._run(body, [Operand(i) for i in (*states, *slices)])]
        emitted = results[num_states:]
        axes = node.attributes.get_ints("scan_output_axes") or [0] * len(emitted)
        results[num_states:] = [_stacked(e, length, a) for e, a in zip(emitted, axes, strict=True)]
        if is_batched:
            results = [_stacked(result, batch, 0) for result in results]
            length = length and batch and length * batch
        self._shapes.trips[node] = length
        return results if scanned[0].is_exact else [_inexact(result) for result in results]

    def _map(self, node: ir.Node) -> list[Operand]:
        body, operands = node.attributes["body"].as_graph(), self._operands(node)
        items = operands[0].info.items
        self._shapes.trips[node] = None if items is None else len(items)
        rows = [
            self._run(body, [_item(operand, position) for operand in operands])
            for position in range(len(items) if items else 1)
        ]
        columns = [[result.info for result in column] for column in zip(*rows, strict=True)]
        if not items:
            return [Operand(replace(column[0], is_sequence=True)) for column in columns]
        return [Operand(sequence_of(column, column[0].dtype)) for column in columns]


def _either(options: Sequence[Operand]) -> Operand:
    """What covers the outputs of the branches that may run."""
    if len(options) == 1:
        return options[0]
    infos = [_blank(option).info for option in options]
    if not all(info.is_complete for info in infos):
        return Operand(_without_shape(infos[0].filled(infos[1])))
    larger = Operand(max(infos, key=lambda info: info.num_bytes))
    return larger if infos[0] == infos[1] else _inexact(larger)


def _blank(operand: Operand) -> Operand:
    """The same type and shape, with unknown content."""
    return Operand(replace(operand.info, is_constant=False))


def _inexact(operand: Operand) -> Operand:
    return operand._replace(info=replace(operand.info, is_exact=False))


def _without_shape(info: Info) -> Info:
    return replace(info, shape=None, items=None)


def _without_axis(info: Info, axis: int) -> Info:
    if info.shape is None:
        return info
    dims = list(info.shape)
    del dims[axis]
    return replace(info, shape=tuple(dims))


def _stacked(operand: Operand, count: int | None, axis: int) -> Operand:
    """`count` values like this one, along a new axis."""
    if (shape := operand.info.shape) is None:
        return Operand(operand.info)
    axis %= len(shape) + 1
    return Operand(replace(operand.info, shape=(*shape[:axis], count, *shape[axis:])))


def _item(operand: Operand, position: int) -> Operand:
    """One tensor of a sequence. Anything else is the same at every position."""
    if operand.info.items:
        return Operand(operand.info.items[position])
    return operand._replace(info=replace(operand.info, is_sequence=False, items=None))


def _shaped(content: NDArray[Any] | None, shape: tuple[int, ...]) -> NDArray[Any] | None:
    return None if content is None else content.reshape(shape)
