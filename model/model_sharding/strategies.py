"""The ways in which one operator can run on a mesh."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from shardplan.model.errors import InputError
from shardplan.model.layouts.layout import Mesh
from shardplan.model.model_sharding.equation import Equation, Term, find
from shardplan.model.model_sharding.site import Site
from shardplan.model.model_sharding.tiling import PARTIAL, WHOLE, Tiling, divides
from shardplan.model.operators.graph import VIEW_OPERATORS, Value

_LEFT_OUT = Value("", "bool", 8, ())
_SUMMABLE = ("float16", "bfloat16", "float32", "float64")


class Strategy(NamedTuple):
    """The tiling in which an operator reads each operand and writes each output."""

    inputs: tuple[Tiling, ...]
    outputs: tuple[Tiling, ...]

    @property
    def fused_input(self) -> int | None:
        """For an Add that runs as an all-reduce with bias, which input is the partial sum."""
        if PARTIAL in self.outputs[0]:
            return None
        return next((place for place, read in enumerate(self.inputs) if PARTIAL in read), None)


@dataclass(frozen=True)
class Task(Site):
    """An operator with its rule applied.

    Attributes
    ----------
    rule
        Its equation, or None if it runs replicated.
    pending
        The positions of the inputs that it may take as partial sums.
    """

    rule: str | None
    pending: tuple[int, ...] = ()

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        """Its inputs by position, and then what its subgraphs capture."""
        return self._values(self.operator.inputs + self.operator.captures)

    @cached_property
    def results(self) -> tuple[Value, ...]:
        return self._values(self.operator.outputs)

    @cached_property
    def equation(self) -> Equation:
        shapes = ([value.shape for value in side] for side in (self.operands, self.results))
        try:
            return Equation.parse(self.rule or "->", *shapes)
        except InputError as error:
            raise InputError(f"the rule for {self.operator.op_type}: {error}") from error

    def _values(self, names: Sequence[str]) -> tuple[Value, ...]:
        return tuple(self.values[name] if name else _LEFT_OUT for name in names)


def strategies(task: Task, mesh: Mesh) -> list[Strategy]:
    """Every strategy, starting with replication.

    Each mesh axis splits one label, carries the partial sum of one input, or does nothing.
    """
    roles: list[str | int | None] = [None, *task.equation.labels, *task.pending]
    found = (_strategy(task, mesh, chosen) for chosen in product(roles, repeat=len(mesh.sizes)))
    return list(dict.fromkeys(strategy for strategy in found if strategy))


def _strategy(task: Task, mesh: Mesh, roles: Sequence[str | int | None]) -> Strategy | None:
    equation, values = task.equation, (*task.operands, *task.results)
    parts = {
        label: math.prod(
            size for size, role in zip(mesh.sizes, roles, strict=True) if role == label
        )
        for label in roles
        if isinstance(label, str)
    }
    if len({role for role in roles if isinstance(role, int)}) > 1:
        return None
    if not equation.allows(parts, [value.shape for value in values]):
        return None
    if not all(_in_mesh_order(roles, term) for term in (*equation.inputs, *equation.outputs)):
        return None
    inputs = tuple(tuple(_read(roles, term, place)) for place, term in enumerate(equation.inputs))
    outputs = tuple(
        tuple(_written(task, roles, term)) if value.name else (WHOLE,) * len(roles)
        for term, value in zip(equation.outputs, task.results, strict=True)
    )
    for tiling, value in zip((*inputs, *outputs), values, strict=True):
        if not divides(tiling, value, mesh) or (PARTIAL in tiling and value.dtype not in _SUMMABLE):
            return None
    return Strategy(inputs, outputs)


def _read(roles: Sequence[str | int | None], term: Term, position: int) -> Iterator[int]:
    for role in roles:
        if isinstance(role, str) and (dim := find(role, term)) is not None:
            yield dim
        else:
            yield PARTIAL if role == position else WHOLE


def _written(task: Task, roles: Sequence[str | int | None], term: Term) -> Iterator[int]:
    for role in roles:
        if isinstance(role, str):
            yield PARTIAL if (dim := find(role, term)) is None else dim
        else:
            yield PARTIAL if role is not None and task.operator.op_type in VIEW_OPERATORS else WHOLE


def _in_mesh_order(roles: Sequence[str | int | None], term: Term) -> bool:
    """Whether the major label of each merged dim has the earlier axis, as a `Tiling` assumes."""
    places = ([labels.index(role) for role in roles if role in labels] for labels in term)
    return all(positions == sorted(positions) for positions in places)
