"""What is known about one value of a model before it runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf import text_format
from numpy.typing import NDArray

from shardplan.formats.onnx.protobuf import MAP_TYPE, holds_maps

STRING_BYTES = 64
"""What a string, or an entry of a map, is taken to occupy."""

Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class Info:
    """A value's type and shape, as far as they are known.

    Attributes
    ----------
    dtype, shape
        Of a tensor, or what the tensors of a sequence have in common. None is unknown.
    items
        A sequence's tensors, if their number is known.
    map_type
        For a type that holds maps, the whole type as protobuf text.
    is_exact
        False if the shape or the content is only planned for, and may differ in a real run.
    is_constant
        Whether the content follows from the input shapes and the model's constants.
    """

    dtype: ir.DataType | None = None
    shape: Dims | None = None
    is_sequence: bool = False
    is_optional: bool = False
    items: tuple["Info", ...] | None = None
    map_type: str = ""
    is_exact: bool = True
    is_constant: bool = False

    @property
    def is_tensor(self) -> bool:
        return not (self.is_sequence or self.is_optional or self.map_type)

    @property
    def has_shape(self) -> bool:
        """Whether the dtype and every dim are known."""
        return self.dtype is not None and self.shape is not None and None not in self.shape

    @property
    def is_complete(self) -> bool:
        """Whether further inference has nothing to add."""
        return self.has_shape or self.is_sequence or bool(self.map_type)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, with 0 for each unknown dim."""
        return tuple(size or 0 for size in self.shape or ())

    @property
    def bits(self) -> int:
        """Per element."""
        if self.dtype is None or self.dtype is ir.DataType.STRING:
            return 8 * STRING_BYTES
        return self.dtype.bitwidth

    @property
    def num_elements(self) -> int:
        if self.items is not None:
            return sum(item.num_elements for item in self.items)
        return math.prod(self.sizes)

    @property
    def num_bytes(self) -> int:
        return -(-self.num_elements * self.bits // 8)

    def filled(self, other: "Info") -> "Info":
        """This, with whatever it leaves unknown taken from `other`."""
        if self.dtype is None and self.shape is None and self.is_tensor:
            return replace(other, is_exact=self.is_exact, is_constant=self.is_constant)
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(shape) == len(other.shape):
            pairs = zip(shape, other.shape, strict=True)
            shape = tuple(theirs if ours is None else ours for ours, theirs in pairs)
        return replace(self, dtype=self.dtype or other.dtype, shape=shape)

    def declare(self, value: ir.Value, shape: Dims | None) -> ir.Value:
        """Gives `value` this type and the given shape, and returns it."""
        value.shape = None if shape is None or self.map_type else ir.Shape(shape)
        value.type = None if self.dtype is None else ir.TensorType(self.dtype)
        if value.type and self.is_sequence:
            value.type = ir.SequenceType(value.type)
        if value.type and self.is_optional:
            value.type = ir.OptionalType(value.type)
        if self.map_type:
            value.metadata_props[MAP_TYPE] = self.map_type
        return value

    def to_proto(self) -> onnx.TypeProto:
        if self.map_type:
            type: onnx.TypeProto = text_format.Parse(self.map_type, onnx.TypeProto())
            return type
        type = onnx.helper.make_tensor_type_proto(self.dtype or 0, self.shape)
        if self.is_sequence:
            type = onnx.helper.make_sequence_type_proto(type)
        return onnx.helper.make_optional_type_proto(type) if self.is_optional else type


def from_proto(type: onnx.TypeProto) -> Info:
    """What a declared type says about a value."""
    if holds_maps(type):
        return Info(map_type=text_format.MessageToString(type))
    if type.HasField("optional_type"):
        return replace(from_proto(type.optional_type.elem_type), is_optional=True)
    if type.HasField("sequence_type"):
        return replace(from_proto(type.sequence_type.elem_type), is_sequence=True)
    tensor = type.tensor_type
    dims = (dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    return Info(
        ir.DataType(tensor.elem_type) or None,
        _without_negatives(list(dims)) if tensor.HasField("shape") else None,
    )


def from_value(value: ir.Value) -> Info:
    """What a value declares. A symbolic dim counts as unknown."""
    optional = isinstance(value.type, ir.OptionalType)
    inner = value.type.elem_type if value.type and optional else value.type
    dims = [dim if isinstance(dim, int) else None for dim in value.shape or ()]
    return Info(
        value.dtype or None,
        None if value.shape is None else _without_negatives(dims),
        is_sequence=isinstance(inner, ir.SequenceType),
        is_optional=optional,
        map_type=value.metadata_props.get(MAP_TYPE, ""),
    )


def from_tensor(tensor: ir.TensorProtocol) -> Info:
    """The dtype and shape of a constant."""
    shape = _without_negatives(tensor.shape.numpy())
    return Info(tensor.dtype or None, shape, is_constant=True)


def from_array(array: NDArray[Any]) -> Info:
    """The dtype and shape of a computed array."""
    is_text = array.dtype.kind in "OSU"
    return Info(ir.DataType.STRING if is_text else ir.DataType.from_numpy(array.dtype), array.shape)


def sequence_of(items: Sequence[Info], dtype: ir.DataType | None) -> Info:
    """A sequence of these items. It has a shape if they all have the same."""
    shapes = {item.shape for item in items}
    return Info(
        dtype,
        shapes.pop() if len(shapes) == 1 else None,
        is_sequence=True,
        items=tuple(replace(item, is_constant=False) for item in items),
    )


def zeros(info: Info) -> NDArray[Any]:
    """A stand-in for a tensor whose content does not matter."""
    if info.dtype is None or info.dtype is ir.DataType.STRING:
        return np.full(info.sizes, "", dtype=object)
    return np.zeros(info.sizes, info.dtype.numpy())


def _without_negatives(dims: Sequence[int | None]) -> Dims:
    return tuple(None if size is None or size < 0 else size for size in dims)
