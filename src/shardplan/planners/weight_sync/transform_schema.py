"""The keys `transform` and `quantize` as users write them."""

from typing import Annotated, Any

from einops import EinopsError
from einops.parsing import ParsedExpression
from pydantic import BeforeValidator, Field, PositiveInt, create_model, model_validator

from shardplan.formats.array_schema import Dtype
from shardplan.formats.schema import Schema
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.weight_sync.arrays import Quantization
from shardplan.model.weight_sync.operations import (
    Groups,
    Multiply,
    Operation,
    Pad,
    Rearrange,
    Slice,
)
from shardplan.model.weight_sync.transform import Part, Transform

_KEYS = {"rearrange": "sizes", "slice": "dim", "pad": "dim", "multiply": None}
"""Each kind of step, with the other key that it takes."""


class _StepSchema(Schema):
    rearrange: str | None = None
    sizes: dict[str, PositiveInt] | None = None
    slice: tuple[int, int] | None = None
    pad: int | None = None
    multiply: float | None = None
    dim: int | None = None

    @model_validator(mode="after")
    def _is_one_step(self) -> "_StepSchema":
        self.operation()
        return self

    def operation(self) -> Operation:
        given = [key for key, value in self if value is not None]
        kinds = [key for key in given if key in _KEYS]
        if len(kinds) != 1:
            raise InputError(f"a step has exactly one of the keys {', '.join(_KEYS)}")
        if extra := [key for key in given if key not in (kinds[0], _KEYS[kinds[0]])]:
            raise InputError(f"`{kinds[0]}` takes no `{extra[0]}`")
        if self.rearrange is not None:
            return Rearrange(*_parse_pattern(self.rearrange), self.sizes or {})
        if self.multiply is not None:
            return Multiply(self.multiply)
        if self.dim is None:
            raise InputError(f"`{kinds[0]}` needs a `dim`")
        return Slice(self.dim, *self.slice) if self.slice else Pad(self.dim, self.pad or 0)


class _ConcatSchema(Schema):
    dim: int
    shards: PositiveInt = 1


def _as_part(part: object) -> object:
    return {"from": part} if isinstance(part, str) else part


def _as_list(parts: object) -> object:
    return parts if isinstance(parts, list | tuple) else [parts]


# `from` is a keyword, so these two cannot be written as classes.
_STEPS: Any = (list[_StepSchema], Field(default_factory=list))
_PART_FIELDS: dict[str, Any] = {"from": (str, ...), "steps": _STEPS}
_PartSchema: Any = create_model("_PartSchema", __base__=Schema, **_PART_FIELDS)
_Part = Annotated[_PartSchema, BeforeValidator(_as_part)]
_ENTRY_FIELDS: dict[str, Any] = {
    "from": (Annotated[list[_Part], BeforeValidator(_as_list), Field(min_length=1)], ...),
    "concat": (_ConcatSchema | None, None),
    "steps": _STEPS,
    "to": (str | None, ...),
}
TransformSchema: Any = create_model("TransformSchema", __base__=Schema, **_ENTRY_FIELDS)


class QuantizeSchema(Schema):
    dtype: Dtype
    block: list[PositiveInt | None]
    suffix: str = "_scale"

    def quantization(self, shape: Shape) -> Quantization:
        """The rule for an array of this shape. No block is longer than its dim."""
        if len(self.block) != len(shape):
            raise InputError(
                f"quantize: the block has {len(self.block)} dims, but the shape is {list(shape)}"
            )
        widths = (min(width or size, size) for width, size in zip(self.block, shape, strict=True))
        return Quantization(self.dtype, tuple(max(width, 1) for width in widths))


def as_transform(entry: Any) -> Transform:
    """The model's form of a validated `TransformSchema`."""
    parts = [
        Part(getattr(part, "from"), [step.operation() for step in part.steps])
        for part in getattr(entry, "from")
    ]
    concat = (entry.concat.dim, entry.concat.shards) if entry.concat else None
    return Transform(parts, concat, [step.operation() for step in entry.steps], entry.to)


def _parse_pattern(pattern: str) -> tuple[Groups, Groups]:
    if pattern.count("->") != 1:
        raise InputError(f"expected a pattern such as 'a (b c) -> c a b', not {pattern!r}")
    try:
        before, after = (ParsedExpression(" ".join(side.split())) for side in pattern.split("->"))
    except EinopsError as error:
        raise InputError(f"the pattern {pattern!r} is not valid: {error}") from None
    if any(side.has_ellipsis or side.has_non_unitary_anonymous_axes for side in (before, after)):
        raise InputError(f"{pattern!r} may hold only names and brackets; numbers go in `sizes`")
    return before.composition, after.composition
