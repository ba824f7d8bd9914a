"""The arrays that a model is run on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.arrays import Arrays
from shardplan.formats.onnx.dims import input_shapes
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.shapes.info import Info, from_value
from shardplan.model.errors import InputError, unknown_name

_KEEPS_VALUES = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})


def make_inputs(
    model: OnnxModel, dims: Mapping[str, int], given: Arrays | None, seed: int
) -> dict[str, Any]:
    """The given inputs in the model's dtypes, and seeded random ones for the others.

    A sequence is a list of arrays, a map is a dict, and an optional input may be None.
    """
    given = given or {}
    shapes = input_shapes(model, dims)
    if unknown := sorted(given.keys() - shapes.keys()):
        raise InputError(unknown_name("input", unknown[0], shapes))
    rng = np.random.default_rng(seed)
    inputs = {}
    for value, (name, shape) in zip(model.inputs, shapes.items(), strict=True):
        info = from_value(value)
        if name in given:
            inputs[name] = converted(name, given[name], info)
        elif info.map_type:
            raise InputError(f"input {name!r} is a map; pass a dict for it to `shardplan.run`")
        else:
            array = _random(value, shape, rng)
            inputs[name] = [array] if info.is_sequence else array
    return inputs


def switch_input(model: OnnxModel, taken: bool) -> dict[str, NDArray[Any]]:
    """The input that selects a branch of a merged decoder, given the model or a branch."""
    name = model.switch or next(iter(model.when))
    value = next(value for value in model.inputs if value.name == name)
    return {name: np.full([1] * len(value.shape or ()), taken)}


def converted(name: str, given: Any, info: Info) -> Any:
    """An input in the type that `info` describes. Raises `InputError` if it cannot be."""
    if info.map_type or (given is None and info.is_optional):
        return given
    if info.is_sequence:
        return [converted(name, item, Info(info.dtype)) for item in given]
    array, dtype = np.asarray(given), (info.dtype or ir.DataType.FLOAT).numpy()
    if dtype.hasobject:
        if array.dtype.kind not in "OSU":
            raise InputError(f"input {name!r} must hold strings, not {array.dtype}")
        return (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
    # An .npz file keeps bfloat16 and the like as raw bytes.
    if array.dtype.type is np.void and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    is_narrow = dtype.kind == "V" and array.dtype.kind in "fiub"
    if not is_narrow and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise InputError(f"input {name!r} must be {dtype}, not {array.dtype}")
    return np.asarray(array, dtype)


def _random(value: ir.Value, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[Any]:
    dtype = value.dtype or ir.DataType.FLOAT
    if dtype is ir.DataType.STRING:
        return np.asarray(rng.integers(0, 10, shape)).astype(str).astype(object)
    array: NDArray[Any]
    if not dtype.is_integer() and dtype is not ir.DataType.BOOL:
        array = rng.uniform(0.1, 1.0, shape)
    elif rows := _table_rows(value):
        array = rng.integers(0, rows, shape)
    else:  # Masks and flags are safest all on.
        array = np.ones(shape)
    return np.asarray(array).astype(dtype.numpy())


def _table_rows(indices: ir.Value) -> int | None:
    """The rows of the smallest table that is looked up with these integers."""
    found = []
    for node, position in indices.uses():
        if node.op_type in _KEEPS_VALUES and position == 0:
            found.append(_table_rows(node.outputs[0]))
        elif node.op_type in ("Gather", "GatherBlockQuantized") and position == 1:
            table = node.inputs[0]
            if table and table.shape:
                axis = node.attributes.get_int("axis" if node.domain == "" else "gather_axis", 0)
                rows = table.shape[axis]
                found.append(rows if isinstance(rows, int) else None)
    return min(filter(None, found), default=None)
