"""A numpy array that lies on devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardplan.formats.shardings import LayoutLike, as_layout
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape, extent, index
from shardplan.model.layouts.equivalence import equivalent
from shardplan.model.layouts.layout import Layout
from shardplan.runtime.reductions import Array


@dataclass(frozen=True, eq=False)
class ShardedArray:
    """An array of `shape`, as one numpy array for each device of its `sharding`."""

    shape: Shape
    sharding: Layout
    shards: Mapping[int, Array] = field(repr=False)

    def __post_init__(self) -> None:
        for device, box in self.sharding.tiles(self.shape).items():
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
        return self.shards[self.sharding.mesh.devices[0]].dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """The whole array, with pending sums carried out."""
        layout, whole = self.sharding, np.empty(self.shape, self.dtype)
        for first, *others in layout.mesh.groups(layout.partial).tolist():
            summands = (self.shards[device] for device in others)
            whole[index(layout.tiles(self.shape)[first])] = sum(summands, self.shards[first])
        return whole if dtype is None else whole.astype(dtype)

    def same_bits(self, other: "ShardedArray") -> bool:
        return self.shards.keys() == other.shards.keys() and all(
            shard.tobytes() == other.shards[device].tobytes()
            for device, shard in self.shards.items()
        )


def require_layout(name: str, array: object, shape: Shape, dtype: str, layout: Layout) -> None:
    """Raises `InputError` unless `array` is a `ShardedArray` of this shape, dtype and layout."""
    if not (
        isinstance(array, ShardedArray)
        and (array.shape, array.dtype) == (shape, np.dtype(dtype))
        and equivalent(shape, array.sharding, layout)
    ):
        raise InputError(
            f"{name} must be a ShardedArray of {dtype}{list(shape)}, "
            f"laid out as {layout} on the mesh {layout.mesh} of the plan"
        )


def collected(
    shape: Shape, layout: Layout, shards: dict[int, Array], out: ShardedArray | None
) -> ShardedArray:
    """The array that these shards make up: a new one, or `out` with the shards copied in."""
    if out is None:
        return ShardedArray(shape, layout, shards)
    for device, shard in shards.items():
        out.shards[device][...] = shard
    return out
