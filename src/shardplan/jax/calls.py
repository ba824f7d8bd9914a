"""The calls that take and return `jax.Array`, on any devices."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardplan.api import reshard_arrays
from shardplan.formats.files import StrPath
from shardplan.formats.shardings import as_layout, is_key_array, is_layout
from shardplan.formats.trees import flatten
from shardplan.jax.shardings import assembled, jax_mesh, jax_sharding, require_even, shards_of
from shardplan.jax.steps import obstacle, run_steps
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.equivalence import equivalent
from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import Steps
from shardplan.model.weight_sync.changes import Entry
from shardplan.model.weight_sync.problem import SyncProblem, sources_of, targets_of
from shardplan.planners.kind import AnyResult
from shardplan.runtime.sharded_array import ShardedArray


def apply(plan: AnyResult | StrPath, arrays: Any) -> Any:
    """Carries out a reshard plan on `jax.Array`s, and returns them with the target shardings.

    A plan for one array takes and returns one. A plan for many takes a pytree, and returns a dict
    by target name. A plan of collectives runs on the devices, and any other through host memory.
    """
    result = reshard_arrays.usable(plan, ReshardProblem, SyncProblem)
    if isinstance(result.problem, SyncProblem):
        return _apply_many(result, flatten(arrays))
    return _apply_one(result, arrays, jax_sharding(result.problem.target, _mesh_of(arrays)))


def reshard_with_intermediate_sharding(
    x: Any,
    in_sharding: Any,
    out_sharding: Any,
    *,
    donate: bool = False,
    may_alias: bool | None = None,
    **options: Any,
) -> Any:
    """Plans and carries out the reshard of each array in a pytree, and returns the new pytree.

    One sharding may stand for a whole subtree. A `jax.Array` starts from its own sharding, and any
    other array is first put on `in_sharding`. An `out_sharding` of None leaves it where it is.
    `options` are those of `reshard`.

    The other keywords are those of the namesake in pathways-utils. `donate` deletes the arrays
    that moved, and `may_alias=False` copies those that need not. Without `options`, plans and
    their compiled programs are kept for later calls.
    """
    planner = (
        lru_cache(maxsize=None)(lambda *case: _plan(*case, **options)) if options else _cached_plan
    )
    leaves, structure = jax.tree.flatten(x)
    sources, targets = _for_each_leaf(in_sharding, x), _for_each_leaf(out_sharding, x)
    moved = [_move(planner, *each) for each in zip(leaves, sources, targets, strict=True)]
    pairs = zip(leaves, moved, strict=True)
    staying = {id(old) for old, new in pairs if _may_share_buffers(old, new)}
    if may_alias is False:
        pairs = zip(leaves, moved, strict=True)
        moved = [new.copy() if id(old) in staying else new for old, new in pairs]
    if donate:
        jax.block_until_ready(moved)
        for old in {id(leaf): leaf for leaf in leaves if id(leaf) not in staying}.values():
            if isinstance(old, jax.Array):
                old.delete()
    return jax.tree.unflatten(structure, moved)


def _may_share_buffers(old: Any, new: Any) -> bool:
    """Whether an array needed no step."""
    if not isinstance(old, jax.Array):
        return False
    return old is new or equivalent(old.shape, as_layout(old.sharding), as_layout(new.sharding))


def _for_each_leaf(shardings: Any, tree: Any) -> list[Any]:
    """The sharding of each leaf of a pytree, from a prefix of it."""
    prefix: Any
    given, prefix = jax.tree.flatten(shardings, is_leaf=is_layout)
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError as error:
        raise InputError(f"the shardings do not match the arrays: {error}"[:300]) from None
    return [each for each, sub in zip(given, subtrees, strict=True) for _ in jax.tree.leaves(sub)]


def _move(planner: Any, array: Any, source: Any, target: Any) -> Any:
    if target is None:
        return array
    if isinstance(array, jax.core.Tracer):
        raise InputError("the array is being traced; under `jit`, use `as_function`")
    sharding = _concrete(target, _mesh_of(array))
    layout = as_layout(sharding)
    require_even("the target", np.shape(array), layout.with_rank(np.ndim(array)))
    if not isinstance(array, jax.Array):
        array = jax.device_put(array, sharding if source is None else _concrete(source, None))
    if array.sharding == sharding:
        return array
    if is_key_array(array):
        bits = _move(planner, jax.random.key_data(array), None, sharding)
        return jax.device_put(_as_keys(bits, array), sharding)
    result = planner(array.shape, array.dtype, as_layout(array.sharding), layout)
    return _apply_one(result, array, sharding)


def _plan(shape: Shape, dtype: Any, source: Layout, target: Layout, **options: Any) -> AnyResult:
    """Collectives run on the devices, so they come first wherever they can do the job."""
    case = shape, dtype, source, target
    if set(source.mesh.devices) == set(target.mesh.devices):
        result = reshard_arrays.plan_one(*case, **{"collectives_only": True, **options})
        if result.plan is not None:
            return result
    return reshard_arrays.plan_one(*case, **options)


_cached_plan = lru_cache(maxsize=256)(_plan)


def _apply_one(result: Any, array: Any, sharding: Any) -> jax.Array:
    problem = result.problem
    shape, source = problem.shape, problem.source
    require_even("the target", shape, problem.target)
    shards = shards_of("the array", array, shape, problem.dtype, source)
    if shape and not obstacle(shape, source, result.plan):
        return assembled(shape, sharding, _on_devices(shape, source, result.plan, shards))
    moved = reshard_arrays.apply(result, _on_host(shape, source, shards))
    return assembled(shape, sharding, moved.shards)


def _on_devices(
    shape: Shape, source: Layout, steps: Steps, shards: Mapping[int, Any]
) -> dict[int, Any]:
    """The new shards. Lining up the tiles along one axis frees them from both ends' meshes."""
    line, function = _lined_up(shape, source, steps)
    rows, *others = source.tile_shape(shape)
    with jax.set_mesh(line.mesh):
        tiles = function(assembled((rows * len(source.mesh), *others), line, shards))
    return {shard.device.id: shard.data for shard in tiles.addressable_shards}


@lru_cache(maxsize=256)
def _lined_up(shape: Shape, source: Layout, steps: Steps) -> tuple[Any, Any]:
    mesh, spec = (
        jax_mesh(Mesh({"all": len(source.mesh)}, source.mesh.devices)),
        PartitionSpec("all"),
    )
    function = jax.shard_map(
        lambda tile: run_steps(shape, source, steps, "all", tile),
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    line = NamedSharding(mesh, spec)
    return line, jax.jit(function, out_shardings=line)


def _apply_many(result: Any, arrays: Mapping[str, Any]) -> dict[str, jax.Array]:
    problem, wanted = result.problem, targets_of(result.problem)
    for name, (shape, _, layout) in wanted.items():
        require_even(name, shape, layout)
    sources = {}
    for name, (shape, dtype, layout) in sources_of(problem).items():
        array: Any = arrays.get(name)
        bits = jax.random.key_data(array) if is_key_array(array) else array
        sources[name] = _on_host(shape, layout, shards_of(name, bits, shape, dtype, layout))
    moved, targets = reshard_arrays.apply(result, sources), {}
    for entry in problem.arrays:
        first = arrays.get(entry.name)
        for name in entry.target_names:
            shape, dtype, layout = wanted[name]
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise InputError(f"{name}: JAX has no {dtype} unless jax_enable_x64 is set")
            sharding = jax_sharding(layout, _mesh_of(first))
            targets[name] = assembled(shape, sharding, moved.pop(name).shards)
        if isinstance(entry, Entry) and is_key_array(first):
            targets[entry.target_name] = _as_keys(targets[entry.target_name], first)
    return targets


def _on_host(shape: Shape, layout: Layout, shards: Mapping[int, Any]) -> ShardedArray:
    if len(shards) < len(layout.mesh):
        raise InputError("this plan runs through one host's memory, which lacks some of the shards")
    return ShardedArray(
        shape, layout, {device: np.asarray(data) for device, data in shards.items()}
    )


def _as_keys(bits: jax.Array, like: Any) -> Any:
    with jax.set_mesh(None):
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(like))


def _concrete(sharding: Any, like: Any) -> Any:
    """The caller's own sharding if it has devices, and otherwise one on JAX's."""
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        return jax_sharding(as_layout(sharding), mesh)
    if isinstance(sharding, jax.sharding.Sharding):
        return sharding
    return jax_sharding(as_layout(sharding), like)


def _mesh_of(array: Any) -> Any:
    mesh = getattr(getattr(array, "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, jax.sharding.Mesh) else None
