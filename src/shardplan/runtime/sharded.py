"""A numpy array that lies on devices, and running reshard steps on one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import psutil
from numpy.typing import ArrayLike, DTypeLike

from shardplan.formats.shardings import LayoutLike, as_layout
from shardplan.model.errors import InputError, ShardplanError
from shardplan.model.reshard.boxes import Shape, extent, index
from shardplan.model.reshard.layout import Layout
from shardplan.model.reshard.problem import item_bytes
from shardplan.model.reshard.steps import Steps
from shardplan.model.units import format_bytes
from shardplan.runtime.backend import Backend
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.reductions import Array
from shardplan.runtime.reshard import run_steps


@dataclass(frozen=True, eq=False)
class ShardedArray:
    """An array of `shape`, as one numpy array for each device of its layout."""

    shape: Shape
    layout: Layout
    shards: Mapping[int, Array] = field(repr=False)

    def __post_init__(self) -> None:
        for device, box in self.layout.tiles(self.shape).items():
            shard = self.shards.get(device)
            if shard is None or shard.shape != extent(box) or shard.dtype != self.dtype:
                raise InputError(
                    f"device {device} needs a shard of shape {extent(box)}, all of one dtype"
                )

    @classmethod
    def split(cls, array: ArrayLike, sharding: LayoutLike, seed: int = 0) -> "ShardedArray":
        """Copies an array into tiles. With pending sums, each element goes to a random summand."""
        whole, layout = np.asarray(array), as_layout(sharding)
        mesh = layout.mesh
        shards = {
            device: whole[index(box)].copy() for device, box in layout.tiles(whole.shape).items()
        }
        zero = np.array(-0.0).astype(whole.dtype)  # Adding it changes no bit, not even of -0.0.
        for axis in layout.partial:
            rng = np.random.default_rng([seed, mesh.names.index(axis)])
            owners = np.asarray(rng.integers(mesh.shape[axis], size=whole.shape, dtype=np.uint16))
            for device, position in zip(mesh.devices, mesh.positions([axis]), strict=True):
                shards[device][owners[index(layout.tiles(whole.shape)[device])] != position] = zero
        return cls(whole.shape, layout, shards)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.shards[self.layout.mesh.devices[0]].dtype

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Array:
        """The whole array, with pending sums carried out."""
        layout, whole = self.layout, np.empty(self.shape, self.dtype)
        for first, *others in layout.mesh.groups(layout.partial).tolist():
            summands = (self.shards[device] for device in others)
            whole[index(layout.tiles(self.shape)[first])] = sum(summands, self.shards[first])
        return whole if dtype is None else whole.astype(dtype)

    def same_bits(self, other: "ShardedArray") -> bool:
        return self.shards.keys() == other.shards.keys() and all(
            shard.tobytes() == other.shards[device].tobytes()
            for device, shard in self.shards.items()
        )


def apply_steps(
    backend: Backend, array: ShardedArray, steps: Steps, target: Layout
) -> ShardedArray:
    """The array in the layout that the steps lead to. Its own shards stay as they are."""
    tiles = [array.shards.get(rank, np.empty(0, array.dtype)) for rank in range(backend.size)]
    results = backend.run(partial(_program, array.shape, array.layout, steps), tiles)
    return ShardedArray(
        array.shape, target, {device: results[device] for device in target.mesh.devices}
    )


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


def require_memory(size: int) -> None:
    """Running a plan takes all its devices' memory on this one machine."""
    if size > (available := psutil.virtual_memory().available):
        raise ShardplanError(
            f"running this plan takes about {format_bytes(size)} of memory and "
            f"{format_bytes(available)} is free; plan a smaller shape to try it"
        )


def _program(shape: Shape, source: Layout, steps: Steps, world: Communicator, tile: Array) -> Array:
    return run_steps(world, tile.copy(), shape, source, steps)
