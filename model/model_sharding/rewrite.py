"""What one device runs in place of an operator."""

from collections.abc import Callable
from dataclasses import replace

from shardplan.model.hardware.cluster import Device
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Mesh
from shardplan.model.model_sharding.rules import rule_name
from shardplan.model.model_sharding.strategies import Strategy, Task
from shardplan.model.model_sharding.tiling import PARTIAL, Tiling, count, tile_of, to_layout
from shardplan.model.operators.graph import Operator, Value
from shardplan.model.operators.work_rules import operator_work


class Piece:
    """One device's share of an operator: a few operators on tiles.

    Most operators run unchanged. The last of `operators` writes the outputs.

    Attributes
    ----------
    own
        The original operator, reading and writing tiles.
    constants
        Small tensors that the rewritten operators need.
    addend, num_addends
        Which part of a partial sum this device computes, and how many parts there are.
    """

    def __init__(self, task: Task, strategy: Strategy, mesh: Mesh, device: int) -> None:
        self.task, self._mesh = task, mesh
        self.values: dict[str, Value] = {}
        self.constants: list[Value] = []
        self.operators: list[Operator] = []
        reads = [*map(self._tile, task.operands, strategy.inputs)]
        num_inputs = len(task.operator.inputs)
        self.own = replace(
            task.operator,
            inputs=tuple(reads[:num_inputs]),
            outputs=tuple(map(self._tile, task.results, strategy.outputs)),
        )
        pending = to_layout(strategy.outputs[0], len(task.results[0].shape), mesh).partial
        self.addend = int(mesh.positions(pending)[mesh.devices.index(device)])
        self.num_addends = count(strategy.outputs[0], PARTIAL, mesh)
        is_split = any(dim >= 0 for tiling in strategy.inputs + strategy.outputs for dim in tiling)
        rewrite = _REWRITES.get(rule_name(task.operator)) if is_split else None
        last = rewrite(self) if rewrite else self.own
        self.operators.append(last)

    @property
    def output(self) -> Value:
        return self.values[self.own.outputs[0]]

    @property
    def scratch(self) -> int:
        """The bytes that it needs besides its inputs and outputs."""
        inner = sum(self.values[step.outputs[0]].num_bytes for step in self.operators[:-1])
        return inner + operator_work(self.operators[-1], self.values).scratch

    def time(self, device: Device) -> float:
        return sum(operator_work(step, self.values).time(device) for step in self.operators)

    def scalar(self, number: int, like: Value) -> str:
        """Adds a constant with the dtype of `like`, and names it."""
        return self._constant(Value("", like.dtype, like.bits, (), integers=(number,)))

    def sizes(self, shape: Shape) -> str:
        """Adds a constant that describes a shape, and names it."""
        return self._constant(Value("", "int64", 64, (len(shape),), integers=shape))

    def before(self, step: Operator, like: Value) -> str:
        """Adds an operator that runs before the last one, and names its result."""
        name = self._declare(replace(like, storage=None, integers=None))
        self.operators.append(replace(step, outputs=(name,)))
        return name

    def step(self, op_type: str, *inputs: str) -> Operator:
        """A new, unnamed operator that writes the output."""
        return Operator("", op_type, inputs, self.own.outputs)

    def _constant(self, value: Value) -> str:
        self.constants.append(self.values[self._declare(value)])
        return self.constants[-1].name

    def _declare(self, value: Value) -> str:
        name = f"{self.output.name}#{len(self.values)}"
        self.values[name] = replace(value, name=name)
        return name

    def _tile(self, value: Value, tiling: Tiling) -> str:
        tile = tile_of(value, tiling, self._mesh)
        self.values[tile.name] = tile
        return tile.name


def _to_tile_shape(op_type: str) -> Callable[[Piece], Operator]:
    def rewrite(piece: Piece) -> Operator:
        return piece.step(op_type, piece.own.inputs[0], piece.sizes(piece.output.shape))

    return rewrite


def _gemm(piece: Piece) -> Operator:
    """Only the first addend of a partial sum includes the bias. Old opsets insist on having one."""
    if not piece.addend:
        return piece.own
    return replace(piece.own, inputs=(*piece.own.inputs[:2], piece.scalar(0, like=piece.output)))


def _conv(piece: Piece) -> Operator:
    inputs = piece.own.inputs[:2] if piece.addend else piece.own.inputs
    channels, per_group = (piece.values[name].shape[1] for name in inputs[:2])
    attributes = {**piece.own.attributes, "group": channels // per_group}
    return replace(piece.own, inputs=inputs, attributes=attributes)


def _attention(piece: Piece) -> Operator:
    """Attributes may say how many heads there are, which must then be the tile's."""
    axis = 1 if len(piece.output.shape) == 4 else -1
    parts = piece.task.output.shape[axis] // piece.output.shape[axis]
    heads = {k: v // parts for k, v in piece.own.attributes.items() if k.endswith("_num_heads")}
    return replace(piece.own, attributes={**piece.own.attributes, **heads})


def _mean(piece: Piece) -> Operator:
    if piece.num_addends == 1:
        return piece.own
    own_mean = piece.before(piece.own, piece.output)
    return piece.step("Div", own_mean, piece.scalar(piece.num_addends, like=piece.output))


def _lookup(piece: Piece) -> Operator:
    """Each device holds some rows of the table, and gives zeros for the others."""
    if piece.num_addends == 1:
        return piece.own
    table, ids = (piece.values[name] for name in piece.own.inputs)
    axis = piece.task.attribute("axis", 0) % len(table.shape)
    rows = piece.scalar(table.shape[axis], like=ids)
    all_rows = piece.scalar(table.shape[axis] * piece.num_addends, like=ids)
    # Mod also turns indices that count from the end into ordinary ones.
    position = piece.before(piece.step("Mod", ids.name, all_rows), ids)
    owner = piece.before(piece.step("Div", position, rows), ids)
    row = piece.before(piece.step("Mod", position, rows), ids)
    found = piece.before(replace(piece.own, inputs=(table.name, row)), piece.output)
    shape = (*ids.shape, *[1] * (len(table.shape) - axis - 1))
    me = piece.scalar(piece.addend, like=ids)
    is_mine = piece.before(piece.step("Equal", owner, me), Value("", "bool", 8, ids.shape))
    mask = piece.before(
        piece.step("Reshape", is_mine, piece.sizes(shape)), Value("", "bool", 8, shape)
    )
    return piece.step("Where", mask, found, piece.scalar(0, like=table))


_REWRITES: dict[str, Callable[[Piece], Operator]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _to_tile_shape("Reshape")),
    "Expand": _to_tile_shape("Expand"),
    "Gemm": _gemm,
    "Conv": _conv,
    "ReduceMean": _mean,
    "Attention": _attention,
    "Gather": _lookup,
}
