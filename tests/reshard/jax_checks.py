"""Tests that import JAX. `test_jax.py` runs them in a process of their own."""

import dataclasses
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

import shardplan
import shardplan.jax
from shardplan import InputError
from shardplan.formats.shardings import as_layout
from shardplan.jax import apply, as_function, reshard_with_intermediate_sharding
from shardplan.jax.shardings import assembled, jax_sharding
from shardplan.model.reshard.evaluate import step_costs
from tests.conftest import EXAMPLES
from tests.reshard.cases import random_layout, seeds
from tests.reshard.hlo import collectives
from tests.test_public_api import describe

jax.config.update("jax_num_cpu_devices", 8)

WHOLE = np.arange(64, dtype="f4").reshape(8, 8)


def mesh_of(shape=(2, 2), devices=range(4), kind=AxisType.Auto):
    grid = np.array(jax.devices())[list(devices)].reshape(shape)
    return Mesh(grid, tuple("xyz"[: len(shape)]), (kind,) * len(shape))


def planned(source, target, shape=WHOLE.shape, dtype="float32", **options):
    problem = {"shape": shape, "dtype": dtype, "source": source, "target": target}
    return shardplan.reshard(
        problem, method="shortest-path", **{"collectives_only": True} | options
    )


def assert_holds(array, whole, sharding):
    assert isinstance(array, jax.Array) and array.sharding.is_equivalent_to(sharding, whole.ndim)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == whole[shard.index].tobytes()


def test_the_surface_is_as_listed():
    lines = Path(__file__).parents[1].joinpath("public_api.txt").read_text().splitlines()
    listed = [line for line in lines if line.startswith("shardplan.jax.")]
    assert list(describe("shardplan.jax", shardplan.jax)) == listed


@pytest.mark.parametrize("seed", seeds(8))
def test_a_function_performs_exactly_the_plans_collectives(seed):
    rng = random.Random(seed)
    devices, kind = rng.sample(range(8), 8), [AxisType.Auto, AxisType.Explicit][seed % 2]
    meshes = [mesh_of(rng.choice([(2, 4), (4, 2), (2, 2, 2)]), devices, kind) for _ in range(2)]
    source, target = (
        jax_sharding(random_layout(rng, as_layout(NamedSharding(mesh, Spec())).mesh, 3), mesh)
        for mesh in meshes
    )
    dtype = rng.choice(["float32", "bfloat16"])
    whole = np.random.default_rng(seed).normal(size=(8, 16, 8)).astype(dtype)
    plan, array = planned(source, target, whole.shape, dtype), jax.device_put(whole, source)
    compiled = jax.jit(as_function(plan), out_shardings=target).lower(array).compile()
    assert_holds(compiled(array), whole, target)
    steps = zip(plan.plan, step_costs(plan.problem, plan.plan), strict=True)
    expected = [(step.kind, cost.received.max()) for step, cost in steps if step.kind != "slice"]
    assert collectives(compiled) == expected


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_function_works_inside_a_mesh_context_and_has_a_gradient(kind):
    mesh = mesh_of(kind=kind)
    source, target = NamedSharding(mesh, Spec("x", "y")), NamedSharding(mesh, Spec(None, "x"))
    function = as_function(planned(source, target, dtype="bfloat16"))
    array = jax.device_put(whole := WHOLE.astype("bfloat16"), source)
    with jax.set_mesh(mesh):
        assert function(array).sharding == target
        gradient = jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))(array)
    assert np.array_equal(gradient, 2 * whole)


@pytest.mark.parametrize("spec", [Spec(("x", "y")), Spec("x"), Spec(None, "x", unreduced={"y"})])
def test_unreduced_axes_are_pending_sums(spec):
    mesh = mesh_of(kind=AxisType.Explicit)
    source, target = NamedSharding(mesh, Spec("x", unreduced={"y"})), NamedSharding(mesh, spec)
    shards = shardplan.ShardedArray.split(WHOLE, source).shards
    array, plan = assembled(WHOLE.shape, source, shards), planned(source, target)
    for moved in (as_function(plan)(array), apply(plan, array)):
        assert as_layout(moved.sharding).partial == as_layout(target).partial
        tiles = {shard.device.id: np.asarray(shard.data) for shard in moved.addressable_shards}
        assert np.array_equal(shardplan.ShardedArray(WHOLE.shape, as_layout(target), tiles), WHOLE)


def test_what_no_function_can_do_is_refused():
    rows, columns = (NamedSharding(mesh_of(), spec) for spec in (Spec("x"), Spec("y", "x")))
    elsewhere = NamedSharding(mesh_of(devices=[3, 2, 1, 0]), Spec("x"))
    with pytest.raises(InputError, match="different device lists"):
        as_function(planned(rows, elsewhere))
    with pytest.raises(InputError, match="uneven tiles"):
        as_function(planned(rows, columns, shape=(7, 8)))
    with pytest.raises(InputError, match="has a send"):
        problem = {"shape": [8, 8], "source": columns, "target": {"mesh": "x=4", "spec": "-,x"}}
        as_function(shardplan.reshard(problem, method="direct"))
    with pytest.raises(InputError, match=r"the plan is for float32\[8, 8\]"):
        as_function(planned(rows, columns))(jnp.ones(3))
    with pytest.raises(InputError, match="pinned_host"):
        reshard_with_intermediate_sharding(WHOLE, rows, rows.with_memory_kind("pinned_host"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    weights: object
    keys: object
    absent: object = None


@pytest.mark.parametrize("devices", [range(4), [2, 0, 3, 1], range(3, 7)])
def test_a_pytree_moves_to_the_callers_mesh(devices):
    source = NamedSharding(mesh_of(), Spec("x"))
    target = NamedSharding(mesh_of((4,), devices, AxisType.Explicit), Spec("x"))
    keys = jax.random.split(jax.random.key(0), 8)
    state = jax.device_put(State(WHOLE, keys), source)
    moved = reshard_with_intermediate_sharding(state, source, target, donate=True)
    assert moved.weights.sharding == moved.keys.sharding == target and moved.absent is None
    assert state.weights.is_deleted() and moved.keys.dtype == keys.dtype
    assert_holds(moved.weights, WHOLE, target)
    assert np.array_equal(jax.random.key_data(moved.keys), jax.random.key_data(keys))


def test_donating_an_array_that_needs_no_step_keeps_its_data():
    source = NamedSharding(mesh_of(), Spec(("x", "y")))
    target = NamedSharding(mesh_of((4,)), Spec("x"))
    array = jax.device_put(WHOLE, source)
    moved = reshard_with_intermediate_sharding(array, source, target, donate=True)
    assert_holds(moved, WHOLE, target)
    copy = reshard_with_intermediate_sharding(moved, target, target, may_alias=False)
    moved.delete()
    assert_holds(copy, WHOLE, target)


def test_scalars_single_devices_and_abstract_meshes():
    abstract = NamedSharding(AbstractMesh((2, 2), ("x", "y")), Spec("y"))
    last = jax.sharding.SingleDeviceSharding(jax.devices()[-1])
    tree = {"a": jnp.asarray(WHOLE), "step": jnp.int32(3)}
    moved = reshard_with_intermediate_sharding(tree, None, {"a": abstract, "step": last})
    assert_holds(moved["a"], WHOLE, NamedSharding(mesh_of(), Spec("y")))
    assert_holds(moved["step"], np.array(3, "i4"), last)


def test_many_arrays_in_a_pytree():
    source, target = (NamedSharding(mesh_of(devices=d), Spec("x")) for d in (range(4), range(4, 8)))
    state = jax.device_put(State(WHOLE, jax.random.split(jax.random.key(0), 8)), source)
    moved = apply(shardplan.reshard({"arrays": state, "target": target}, method="greedy"), state)
    assert list(moved) == ["weights", "keys"] and moved["keys"].dtype == state.keys.dtype
    assert_holds(moved["weights"], WHOLE, target)
    released = shardplan.reshard_with_intermediate_sharding(State(WHOLE, None), source, target)
    assert isinstance(released.weights, shardplan.ShardedArray) and released.keys is None


def test_a_transformed_sync_has_the_simulators_bits():
    plan = shardplan.reshard(EXAMPLES / "weight_sync.json", method="greedy")
    rng, inputs, arrays = np.random.default_rng(0), {}, {}
    for entry in plan.problem.arrays:
        for name, (shape, dtype, layout) in zip(
            entry.source_names, entry.change.sources, strict=True
        ):
            inputs[name] = rng.normal(size=shape).astype(dtype)
            arrays[name] = jax.device_put(inputs[name], jax_sharding(layout))
    moved, target = apply(plan, arrays), NamedSharding(mesh_of((2,), [2, 3]), Spec("x"))
    for name, whole in shardplan.run(plan, inputs=inputs).outputs.items():
        assert_holds(moved[name], whole, target)
