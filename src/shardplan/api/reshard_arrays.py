"""Reshard plans at work on arrays, and the calls that users of pathways-utils look for."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from shardplan.api.plans import with_plan
from shardplan.api.reshard_call import reshard
from shardplan.formats.files import StrPath
from shardplan.formats.shardings import as_layout, encode_layout, is_key_array, is_layout, stored_as
from shardplan.formats.trees import flatten, map_tree
from shardplan.model.errors import InputError, ShardplanError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.transfers import exchanges
from shardplan.model.weight_sync.problem import SyncProblem
from shardplan.planners.kind import AnyResult, require_problem
from shardplan.planners.reshard import json_format as reshard_json
from shardplan.planners.reshard.executor import apply_steps
from shardplan.planners.weight_sync.executor import apply_schedule
from shardplan.planners.weight_sync.transfers_format import encode_rounds
from shardplan.runtime.backends import open_backend
from shardplan.runtime.sharded_array import ShardedArray

_NOMINAL_ELEMENTS = 2**28
"""About the size of the array that is planned for when no shape is given."""


def intermediates(plan: AnyResult | StrPath) -> list[dict[str, Any]]:
    """The layouts between source and target, each as plain `mesh`, `devices` and `spec`."""
    result = usable(plan, ReshardProblem)
    return [encode_layout(step.layout) for step in (result.plan or ())[:-1]]


def transfers(plan: AnyResult | StrPath, rank: int | None = None) -> list[dict[str, Any]]:
    """The steps of the `transfers` format. With `rank`, only what that device sends or receives."""
    result: Any = usable(plan, ReshardProblem, SyncProblem)
    problem = result.problem
    if rank is not None and rank not in range(len(problem.cluster)):
        raise InputError(f"there is no rank {rank} among {len(problem.cluster)} devices")
    if isinstance(problem, SyncProblem):
        return encode_rounds(problem, result.plan, rank)
    return reshard_json.encode_exchanges(
        exchanges(problem.shape, problem.source, result.plan), rank
    )


def apply(plan: AnyResult | StrPath, arrays: Any, *, out: Any = None, backend: str = "sim") -> Any:
    """Carries out a reshard plan, which can be used any number of times.

    A plan for one array takes and returns a `ShardedArray`. A plan for many takes a container of
    them and returns a dict by target name. With `out`, it fills and returns that instead.
    """
    result: Any = usable(plan, ReshardProblem, SyncProblem)
    problem, job = result.problem, open_backend(backend, result.problem.cluster)
    if isinstance(problem, ReshardProblem):
        return apply_steps(job, problem, result.plan, arrays, out)
    targets = apply_schedule(job, problem, result.plan, flatten(arrays), out and flatten(out))
    return targets if out is None else out


def find_intermediate_sharding(
    in_sharding: Any,
    out_sharding: Any,
    *,
    shape: Sequence[int] | None = None,
    dtype: Any = "float32",
    **options: Any,
) -> Any:
    """The `intermediates` of the best plan: a list, which is empty if one step is best.

    `in_sharding` is a layout, a sharded array or a container of either, and the result has its
    structure. A bare layout is planned for `shape` and `dtype`, by default a large even array.
    `options` are those of `reshard`.
    """
    plan = cache(lambda *case: plan_one(*case, **options))

    def find(source: Any, target: Any) -> list[dict[str, Any]]:
        if hasattr(source, "sharding"):
            ends = as_layout(source.sharding), as_layout(target)
            return intermediates(plan(*stored_as(source), *ends))
        ends = as_layout(source), as_layout(target)
        return intermediates(
            plan(_nominal_shape(*ends) if shape is None else tuple(shape), dtype, *ends)
        )

    return map_tree(find, in_sharding, out_sharding, is_leaf=is_layout)


def reshard_with_intermediate_sharding(
    x: Any, in_sharding: Any, out_sharding: Any, *, backend: str = "sim", **options: Any
) -> Any:
    """Plans and carries out the reshard of an array, or of each array in a container.

    Whole arrays are first split by `in_sharding`, which may be None if they have their own. One
    sharding may stand for a whole container. Equal problems are planned once, with the `options`
    of `reshard`.
    """
    plan = cache(lambda *case: plan_one(*case, **options))

    def move(array: Any, source: Any, target: Any) -> Any:
        ends = as_layout(source or getattr(array, "sharding", None)), as_layout(target)
        if is_key_array(array):
            raise InputError("random keys are no numpy arrays; move them with `shardplan.jax`")
        if not isinstance(array, ShardedArray):
            array = ShardedArray.split(array, ends[0])
        return apply(plan(array.shape, array.dtype, *ends), array, backend=backend)

    return map_tree(move, x, in_sharding, out_sharding, is_leaf=is_layout)


def plan_one(shape: Shape, dtype: Any, source: Layout, target: Layout, **options: Any) -> AnyResult:
    """The result of planning one array's reshard. Ctrl-C raises, rather than giving a plan."""
    case = {"shape": shape, "dtype": dtype, "source": source, "target": target}
    # The search alone needs no second process, and so is quickest. `auto` can explain a failure.
    result = reshard(case, **{"method": "shortest-path", **options})
    if result.plan is None and not result.interrupted:
        result = reshard(case, **options)
    if result.interrupted:
        raise KeyboardInterrupt
    return result


def _nominal_shape(source: Layout, target: Layout) -> Shape:
    rank = max(len(source.spec), len(target.spec), 1)
    sizes = list(map(math.lcm, *(layout.with_rank(rank).counts for layout in (source, target))))
    everywhere = math.lcm(len(source.mesh), len(target.mesh))
    for dim in range(rank):
        if math.prod(sizes) < _NOMINAL_ELEMENTS:
            sizes[dim] = everywhere
    return sizes[0] * max(_NOMINAL_ELEMENTS // math.prod(sizes), 1), *sizes[1:]


def usable(plan: AnyResult | StrPath, *kinds: type) -> AnyResult:
    """The result that a plan or its file holds. Raises unless it is feasible and of these kinds."""
    result = with_plan(plan)
    require_problem(result, *kinds)
    if result.evaluation and result.evaluation.violations:
        raise ShardplanError(f"the plan is infeasible: {result.evaluation.violations[0]}")
    return result
