"""A plan for one array as a function that JAX can compile."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardplan.api.reshard_arrays import usable
from shardplan.formats.files import StrPath
from shardplan.jax.shardings import jax_sharding
from shardplan.jax.steps import obstacle, run_steps
from shardplan.model.errors import InputError
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import Steps
from shardplan.planners.kind import AnyResult


def as_function(plan: AnyResult | StrPath) -> Callable[[jax.Array], jax.Array]:
    """A jittable function of one array that performs exactly the plan's collectives.

    Its result has the target's sharding, with the axis types of the argument's mesh. Give an
    enclosing `jit` that as `out_shardings`, or XLA may add a collective of its own.

    Raises `InputError` for a send, for uneven tiles and for ends with different device lists.
    """
    result: Any = usable(plan, ReshardProblem)
    problem = result.problem
    if problem.source.mesh.devices != problem.target.mesh.devices:
        raise InputError(
            "the plan's ends have different device lists, which one `jit` cannot have; use `apply`"
        )
    if reason := obstacle(problem.shape, problem.source, result.plan):
        raise InputError(f"the plan cannot be one JAX function: {reason}")
    compiled = cache(partial(_jitted, problem, result.plan))

    def reshard(array: jax.Array) -> jax.Array:
        if (array.shape, array.dtype) != (problem.shape, np.dtype(problem.dtype)):
            raise InputError(
                f"the plan is for {problem.dtype}{list(problem.shape)}, "
                f"not {array.dtype}{list(array.shape)}"
            )
        moved: jax.Array = compiled(jax.typeof(array).sharding.mesh)(array)
        return moved

    return reshard


def _jitted(problem: ReshardProblem, steps: Steps, like: Any) -> Any:
    """One `shard_map` runs the steps and stacks the tiles, and one on the target unstacks them."""
    source, target = (jax_sharding(end, like) for end in (problem.source, problem.target))
    before, after = source.mesh.axis_names, target.mesh.axis_names

    def perform(tile: jax.Array) -> jax.Array:
        return run_steps(problem.shape, problem.source, steps, before, tile)[None]

    def reshard(array: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(source.mesh.abstract_mesh):
            tiles = _mapped(perform, source.mesh, source.spec, PartitionSpec(before), array)
        with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
            return _mapped(
                lambda tile: tile[0], target.mesh, PartitionSpec(after), target.spec, tiles
            )

    return jax.jit(reshard, out_shardings=target)


def _mapped(
    function: Any, mesh: Any, before: PartitionSpec, after: PartitionSpec, array: Any
) -> Any:
    if mesh.are_all_axes_explicit:
        array = jax.sharding.reshard(array, jax.NamedSharding(mesh, before))
    return jax.shard_map(function, mesh=mesh, in_specs=before, out_specs=after, check_vma=False)(
        array
    )
