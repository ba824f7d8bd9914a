"""The arrays that a model is run on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardplan.formats.arrays import Arrays
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.shapes import input_shapes
from shardplan.model.errors import InputError, unknown_name

_KEEPS_VALUES = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})


def make_inputs(
    model: OnnxModel, dims: Mapping[str, int], given: Arrays | None, seed: int
) -> dict[str, NDArray[Any]]:
    """The given arrays in the model's dtypes, and seeded random ones for the other inputs."""
    given = given or {}
    shapes = input_shapes(model, dims)
    for name in given.keys() - shapes.keys():
        raise InputError(unknown_name("input", name, shapes))
    rng = np.random.default_rng(seed)
    arrays = {}
    for value, (name, shape) in zip(model.inputs, shapes.items(), strict=True):
        dtype = (value.dtype or ir.DataType.FLOAT).numpy()
        if name in given:
            array = np.asarray(given[name])
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise InputError(f"input {name!r} must be {dtype}, not {array.dtype}")
        elif dtype.kind not in "iub":
            array = rng.uniform(0.1, 1.0, shape)
        elif rows := _table_rows(value):
            array = rng.integers(0, rows, shape)
        else:  # Masks and flags are safest all on.
            array = np.ones(shape)
        arrays[name] = np.asarray(array, dtype)
    return arrays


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
