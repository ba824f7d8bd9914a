"""From layouts to JAX's shardings, and between a `jax.Array` and its shards."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shardplan.formats.shardings import as_layout
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.equivalence import equivalent
from shardplan.model.layouts.layout import Layout, Mesh


def jax_mesh(mesh: Mesh, like: Any = None) -> jax.sharding.Mesh:
    """The mesh on JAX's devices of those ids, with the axis types of the JAX mesh `like`."""
    by_id = {device.id: device for device in jax.devices()}
    if absent := [device for device in mesh.devices if device not in by_id]:
        raise InputError(f"the plan uses device {absent[0]}, but JAX has only {len(by_id)} devices")
    known = dict(zip(like.axis_names, like.axis_types, strict=True)) if like else {}
    usual = AxisType.Explicit if set(known.values()) == {AxisType.Explicit} else AxisType.Auto
    grid = np.array([by_id[device] for device in mesh.devices]).reshape(mesh.sizes)
    return jax.sharding.Mesh(grid, mesh.names, tuple(known.get(n, usual) for n in mesh.names))


def jax_sharding(layout: Layout, like: Any = None) -> NamedSharding:
    """The layout as a sharding, with the axis types of the JAX mesh `like`."""
    entries = (axes or None for axes in layout.spec)
    spec = PartitionSpec(*entries, unreduced=frozenset(layout.partial))
    return NamedSharding(jax_mesh(layout.mesh, like), spec)


def require_even(name: str, shape: Shape, layout: Layout) -> None:
    """Raises `InputError` for tiles of several sizes, which a `jax.Array` cannot have."""
    if any(size % count for size, count in zip(shape, layout.counts, strict=False)):
        raise InputError(
            f"{name}: JAX has no uneven tiles, and {layout} on the mesh {layout.mesh} "
            f"does not divide the shape {list(shape)}"
        )


def shards_of(name: str, array: Any, shape: Shape, dtype: str, layout: Layout) -> dict[int, Any]:
    """The shards by device id. Raises `InputError` unless the array is as the plan expects."""
    if isinstance(array, jax.core.Tracer):
        raise InputError(f"{name} is being traced; under `jit`, use `as_function`")
    if not (
        isinstance(array, jax.Array)
        and (array.shape, array.dtype) == (shape, np.dtype(dtype))
        and equivalent(shape, as_layout(array.sharding), layout)
    ):
        raise InputError(
            f"{name} must be a jax.Array of {dtype}{list(shape)}, "
            f"laid out as {layout} on the mesh {layout.mesh} of the plan"
        )
    return {shard.device.id: shard.data for shard in array.addressable_shards}


def assembled(shape: Shape, sharding: Any, shards: Mapping[int, Any]) -> jax.Array:
    """The array with these shards, by device id. Those that are in place are not copied."""
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        return _unreduced(sharding, shards)
    placed = [jax.device_put(shards[device.id], device) for device in sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def _unreduced(sharding: Any, shards: Mapping[int, Any]) -> jax.Array:
    """JAX 0.12 cannot make such an array from its shards, so a `shard_map` unstacks them."""
    mesh, stacked = sharding.mesh, PartitionSpec(sharding.mesh.axis_names)
    shape = (mesh.size, *next(iter(shards.values())).shape)
    rows = {device: shard[None] for device, shard in shards.items()}
    unstack = jax.shard_map(
        lambda row: row[0], mesh=mesh, in_specs=stacked, out_specs=sharding.spec, check_vma=False
    )
    with jax.set_mesh(mesh):
        array: jax.Array = jax.jit(unstack)(assembled(shape, NamedSharding(mesh, stacked), rows))
    return array
