"""A plan lowered to the instructions that one device follows. Running and exporting share them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardplan.model.layouts import boxes
from shardplan.model.layouts.layout import Layout
from shardplan.model.model_sharding.dataflow import COMPUTE, CONVERT, GATHER, LiveTensor, step
from shardplan.model.model_sharding.problem import ModelShardingPlan, ModelShardingProblem
from shardplan.model.model_sharding.rewrite import LocalOperator
from shardplan.model.model_sharding.strategies import Strategy, Task
from shardplan.model.model_sharding.tiling import Tiling, replicated, tile_of, to_layout
from shardplan.model.operators.graph import Operator, Value
from shardplan.model.reshard.steps import Step


class Compute(NamedTuple):
    """An operator on tiles. `constants` are inputs that belong to the instruction itself."""

    operator: Operator
    values: Mapping[str, Value]
    constants: tuple[Value, ...] = ()


class Cut(NamedTuple):
    """A view of part of a tile."""

    source: Value
    result: Value
    box: boxes.Box

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        return array[boxes.index(self.box)]


class Rearrange(NamedTuple):
    """A view of a weight's tile with its dims in another `order`, or else in another shape."""

    source: Value
    result: Value
    order: tuple[int, ...] | None

    @classmethod
    def of(cls, view: Task, source: Value, result: Value) -> "Rearrange":
        if view.operator.op_type != "Transpose":
            return cls(source, result, None)
        return cls(source, result, tuple(view.attribute("perm", reversed(range(view.rank)))))

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.transpose(self.order) if self.order else array.reshape(self.result.shape)


class Communication(NamedTuple):
    """A reshard step on the tiles of `whole`, which lie in the layout `before`.

    With `consumes`, the source is freed on the way.
    """

    source: Value
    result: Value
    whole: Value
    before: Layout
    step: Step
    bias: Value | None = None
    consumes: bool = False

    def as_cut(self, device: int) -> Cut:
        """What a slice step amounts to on one device."""
        old, new = (
            layout.tiles(self.whole.shape)[device] for layout in (self.before, self.step.layout)
        )
        return Cut(self.source, self.result, _within(new, old))


class Free(NamedTuple):
    names: tuple[str, ...]


Instruction = Compute | Cut | Rearrange | Communication | Free


class Share(NamedTuple):
    """Where a device's `tile` lies in the `whole` tensor."""

    tile: Value
    whole: Value
    box: boxes.Box

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of tiles in each dim."""
        sizes = zip(self.whole.shape, self.tile.shape, strict=True)
        return tuple(whole // tile if tile else 1 for whole, tile in sizes)

    @property
    def position(self) -> tuple[int, ...]:
        """Which of those tiles it is."""
        return tuple(start // max(1, stop - start) for start, stop in self.box)


class Program:
    """What one device is given, does and hands back.

    Attributes
    ----------
    stored
        Its tiles of the weights, and the constants.
    """

    def __init__(self, problem: ModelShardingProblem, plan: ModelShardingPlan, device: int) -> None:
        flow = problem.flow
        self._plan, self.device, self._options = plan, device, problem.options[plan.mesh]
        values, whole = flow.graph.values, replicated(plan.mesh)
        self._held = dict.fromkeys(flow.constants, whole)
        self._held |= {name: plan.held(t, self._options) for name, t in flow.tensors.items()}
        self.stored = [self._share(values[name], plan.origins[name]) for name in flow.weights]
        self.stored += [self._share(value, whole) for value in flow.constants.values()]
        self.inputs = [self._share(t.value, self._held[t.value.name]) for t in flow.inputs]
        self.outputs = [self._share(values[name], self._held[name]) for name in flow.graph.outputs]
        self._permanent = {share.tile.name for share in self.stored}
        self._tiles: dict[str, list[str]] = defaultdict(list)
        self.instructions = list(self._lower())

    def _lower(self) -> Iterator[Instruction]:
        flow = self._options.flow
        converted, freed = defaultdict(list), defaultdict(list)
        for tensor in flow.tensors.values():
            converted[tensor.converted].append(tensor)
            if tensor.value.name not in flow.graph.outputs:
                freed[tensor.freed - 1].append(tensor)
        for index, task in enumerate(flow.tasks):
            for phase in (GATHER, COMPUTE, CONVERT):
                if phase == COMPUTE:
                    yield from self._run(index, task, self._plan.strategies[index])
                for tensor in converted[step(index, phase)]:
                    yield from self._view(tensor)
                    yield from self._convert(tensor)
                for tensor in freed[step(index, phase)]:
                    held = self._tile(tensor.value, self._held[tensor.value.name])
                    yield self._free([held.name, *self._tiles.pop(tensor.value.name, ())])

    def _run(self, index: int, task: Task, strategy: Strategy) -> Iterator[Instruction]:
        for value, tiling in zip(task.operands, strategy.inputs, strict=True):
            if value.name:
                yield from self._read(value, tiling)
        if (at := strategy.fused_input) is not None:
            partial, bias = (self._tile(task.operands[i], strategy.inputs[i]) for i in (at, 1 - at))
            result = self._tile(task.output, strategy.outputs[0])
            before = self._layout(task.output, strategy.inputs[at])
            yield Communication(
                partial, result, task.output, before, self._plan.fusions[index], bias
            )
            return
        local = LocalOperator(task, strategy, self._plan.mesh, self.device)
        for operator in local.operators:
            constants = tuple(value for value in local.constants if value.name in operator.inputs)
            yield Compute(operator, local.values, constants)
        yield self._free([operator.outputs[0] for operator in local.operators[:-1]])

    def _read(self, value: Value, tiling: Tiling) -> Iterator[Cut]:
        held, read = self._share(value, self._held[value.name]), self._share(value, tiling)
        name, made = read.tile.name, self._tiles[value.name]
        if name != held.tile.name and name not in made and name not in self._permanent:
            made.append(name)
            yield Cut(held.tile, read.tile, _within(read.box, held.box))

    def _view(self, tensor: LiveTensor) -> Iterator[Rearrange]:
        """Makes the views that lead from a stored weight to this tensor. They take no memory."""
        if not tensor.value.storage:
            return
        tiling = self._plan.origins[tensor.value.storage]
        for view in tensor.views:
            source = self._tile(view.input(0), tiling)
            tiling = self._options.through(view)[tiling]
            result = self._tile(view.output, tiling)
            if result.name not in self._permanent:
                self._permanent.add(result.name)
                yield Rearrange.of(view, source, result)

    def _convert(self, tensor: LiveTensor) -> Iterator[Instruction]:
        value = tensor.value
        if not (conversion := self._plan.conversions.get(value.name)):
            return
        tiling = self._plan.source(tensor, self._options)
        source, before = self._tile(value, tiling), self._layout(value, tiling)
        for number, move in enumerate(conversion.steps, 1):
            result = self._tile(value, conversion.target)
            if number < len(conversion.steps):
                shape = move.layout.tile_shape(value.shape)
                result = replace(value, name=f"{source.name}'", shape=shape)
            yield Communication(
                source, result, value, before, move, None, source.name not in self._permanent
            )
            source, before = result, move.layout

    def _free(self, names: Sequence[str]) -> Free:
        return Free(tuple(name for name in names if name not in self._permanent))

    def _tile(self, value: Value, tiling: Tiling) -> Value:
        return tile_of(value, tiling, self._plan.mesh)

    def _layout(self, value: Value, tiling: Tiling) -> Layout:
        return to_layout(tiling, len(value.shape), self._plan.mesh)

    def _share(self, value: Value, tiling: Tiling) -> Share:
        box = self._layout(value, tiling).tiles(value.shape)[self.device]
        return Share(self._tile(value, tiling), value, box)


def _within(box: boxes.Box, outer: boxes.Box) -> boxes.Box:
    spans = zip(box, outer, strict=True)
    return tuple((start - origin, stop - origin) for (start, stop), (origin, _) in spans)
