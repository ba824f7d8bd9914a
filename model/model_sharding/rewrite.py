"""What one device runs in place of an operator."""

from collections.abc import Callable
from dataclasses import replace

from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Mesh
from shardplan.model.model_sharding.rules import rule_name
from shardplan.model.model_sharding.strategies import Strategy, Task
from shardplan.model.model_sharding.tiling import PARTIAL, Tiling, count, tile_of, to_layout
from shardplan.model.operators.graph import Operator, Value
from shardplan.model.operators.work import Work
from shardplan.model.operators.work_rules import operator_work


class LocalOperator:
    """One device's share of an operator: a few operators on tiles.

    Most operators run unchanged. The last of `operators` writes the outputs.

    Attributes
    ----------
    on_tiles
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
        self.on_tiles = replace(
            task.operator,
            inputs=tuple(reads[:num_inputs]),
            outputs=tuple(map(self._tile, task.results, strategy.outputs)),
        )
        pending = to_layout(strategy.outputs[0], len(task.results[0].shape), mesh).partial
        self.addend = int(mesh.positions(pending)[mesh.devices.index(device)])
        self.num_addends = count(strategy.outputs[0], PARTIAL, mesh)
        is_split = any(dim >= 0 for tiling in strategy.inputs + strategy.outputs for dim in tiling)
        rewrite = _REWRITES.get(rule_name(task.operator)) if is_split else None
        last = rewrite(self) if rewrite else self.on_tiles
        self.operators.append(last)

    @property
    def output(self) -> Value:
        return self.values[self.on_tiles.outputs[0]]

    @property
    def scratch(self) -> int:
        """The bytes that it needs besides its inputs and outputs."""
        inner = sum(self.values[step.outputs[0]].num_bytes for step in self.operators[:-1])
        return inner + operator_work(self.operators[-1], self.values).scratch

    @property
    def works(self) -> list[Work]:
        """What each of its operators asks of the device."""
        return [operator_work(step, self.values) for step in self.operators]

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
        return Operator("", op_type, inputs, self.on_tiles.outputs)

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


def _to_tile_shape(op_type: str) -> Callable[[LocalOperator], Operator]:
    def rewrite(local: LocalOperator) -> Operator:
        return local.step(op_type, local.on_tiles.inputs[0], local.sizes(local.output.shape))

    return rewrite


def _gemm(local: LocalOperator) -> Operator:
    """Only the first addend of a partial sum includes the bias. Old opsets insist on having one."""
    if not local.addend:
        return local.on_tiles
    return replace(
        local.on_tiles, inputs=(*local.on_tiles.inputs[:2], local.scalar(0, like=local.output))
    )


def _conv(local: LocalOperator) -> Operator:
    inputs = local.on_tiles.inputs[:2] if local.addend else local.on_tiles.inputs
    channels, per_group = (local.values[name].shape[1] for name in inputs[:2])
    attributes = {**local.on_tiles.attributes, "group": channels // per_group}
    return replace(local.on_tiles, inputs=inputs, attributes=attributes)


def _attention(local: LocalOperator) -> Operator:
    """Attributes may say how many heads there are, which must then be the tile's."""
    axis = 1 if len(local.output.shape) == 4 else -1
    parts = local.task.output.shape[axis] // local.output.shape[axis]
    heads = {
        k: v // parts for k, v in local.on_tiles.attributes.items() if k.endswith("_num_heads")
    }
    return replace(local.on_tiles, attributes={**local.on_tiles.attributes, **heads})


def _mean(local: LocalOperator) -> Operator:
    if local.num_addends == 1:
        return local.on_tiles
    own_mean = local.before(local.on_tiles, local.output)
    return local.step("Div", own_mean, local.scalar(local.num_addends, like=local.output))


def _lookup(local: LocalOperator) -> Operator:
    """Each device holds some rows of the table, and gives zeros for the others."""
    if local.num_addends == 1:
        return local.on_tiles
    table, ids = (local.values[name] for name in local.on_tiles.inputs)
    axis = local.task.attribute("axis", 0) % len(table.shape)
    rows = local.scalar(table.shape[axis], like=ids)
    all_rows = local.scalar(table.shape[axis] * local.num_addends, like=ids)
    # Mod also turns indices that count from the end into ordinary ones.
    position = local.before(local.step("Mod", ids.name, all_rows), ids)
    owner = local.before(local.step("Div", position, rows), ids)
    row = local.before(local.step("Mod", position, rows), ids)
    found = local.before(replace(local.on_tiles, inputs=(table.name, row)), local.output)
    shape = (*ids.shape, *[1] * (len(table.shape) - axis - 1))
    me = local.scalar(local.addend, like=ids)
    is_mine = local.before(local.step("Equal", owner, me), Value("", "bool", 8, ids.shape))
    mask = local.before(
        local.step("Reshape", is_mine, local.sizes(shape)), Value("", "bool", 8, shape)
    )
    return local.step("Where", mask, found, local.scalar(0, like=table))


_REWRITES: dict[str, Callable[[LocalOperator], Operator]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _to_tile_shape("Reshape")),
    "Expand": _to_tile_shape("Expand"),
    "Gemm": _gemm,
    "Conv": _conv,
    "ReduceMean": _mean,
    "Attention": _attention,
    "Gather": _lookup,
}
