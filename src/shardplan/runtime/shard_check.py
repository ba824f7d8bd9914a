"""What `run` needs around a reshard: its inputs, and the comparison of every shard."""

from collections.abc import Mapping

import numpy as np

from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.tiled_arrays import item_bytes
from shardplan.runtime.compare import RunReport, compare
from shardplan.runtime.reductions import Array
from shardplan.runtime.sharded_array import ShardedArray
from shardplan.runtime.usage import Usage

TOO_LARGE = "one machine holds all the devices' tiles, so plan a smaller shape to try it"


def sample(shape: Shape, dtype: str, rng: np.random.Generator) -> Array:
    """Random values that use most of the dtype's bits."""
    if np.dtype(dtype).kind in "iub":
        return np.asarray(rng.integers(0, 2 if dtype == "bool" else 2**63, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def checked_input(name: str, array: Array, shape: Shape, dtype: str) -> Array:
    """An .npz file stores bfloat16 and the other narrow floats as raw bytes."""
    if (
        array.dtype.kind == "V"
        and not array.dtype.isbuiltin
        and array.itemsize == item_bytes(dtype)
    ):
        array = array.view(dtype)
    if (array.shape, array.dtype) != (shape, np.dtype(dtype)):
        raise InputError(
            f"{name} must be {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}"
        )
    return array


def report(
    moved: Mapping[str, ShardedArray],
    expected: Mapping[str, ShardedArray],
    usage: Usage,
    planned_memory: Mapping[str, int],
) -> RunReport:
    """The shards match only if every bit does."""
    wrong = [name for name in expected if not moved[name].same_bits(expected[name])]
    _, error = compare(
        *(
            {name: [side[name].shards[d] for d in expected[name].shards] for name in wrong}
            for side in (moved, expected)
        )
    )
    outputs = {name: np.asarray(array) for name, array in moved.items()}
    peaks = {
        "peak_memory": max(usage.peak_memory),
        "planned_peak_memory": max(planned_memory.values()),
    }
    return RunReport(not wrong, error, usage.collectives, outputs, peaks)
