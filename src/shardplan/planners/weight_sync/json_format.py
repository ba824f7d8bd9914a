"""Many-array problems and their schedules as a plan file stores them."""

from typing import Any

from pydantic import Field, NonNegativeInt

from shardplan.formats.cluster import ClusterSchema, build_cluster, encode_cluster
from shardplan.formats.schema import Schema, validate, without_empty
from shardplan.formats.shardings import LayoutSchema, encode_layout
from shardplan.model.errors import InputError
from shardplan.model.weight_sync.changes import AnyEntry, Bundle, Change, Entry, Recipe
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.problem import Route, SyncProblem
from shardplan.planners.weight_sync.recipe_format import RecipeSchema, encode_recipe


class _ChangeSchema(Schema):
    shape: list[int]
    dtype: str
    source: LayoutSchema
    target: LayoutSchema
    target_dtype: str


class _ProblemSchema(Schema):
    arrays: list[tuple[str, str, NonNegativeInt]]
    changes: list[_ChangeSchema]
    bundles: list[tuple[list[str], list[str], NonNegativeInt]] = Field(default_factory=list)
    recipes: list[RecipeSchema] = Field(default_factory=list)
    donate: bool
    preallocated: bool
    spare: NonNegativeInt | None
    cluster: ClusterSchema


class _ScheduleSchema(Schema):
    waves: list[int]
    routed_by: list[int]
    routings: list[list[tuple[int, int | None]]]


def encode_problem(problem: SyncProblem) -> dict[str, Any]:
    """The problem as plain data, with each distinct change once. Bundles follow all entries."""
    numbers: dict[Change, int] = {}
    recipes: dict[Recipe, int] = {}
    bundles = [
        [
            list(each.source_names),
            list(each.target_names),
            recipes.setdefault(each.change, len(recipes)),
        ]
        for each in problem.arrays
        if isinstance(each, Bundle)
    ]
    return {
        "arrays": [
            [each.name, each.target_name, numbers.setdefault(each.change, len(numbers))]
            for each in problem.arrays
            if isinstance(each, Entry)
        ],
        "changes": [
            {
                "shape": list(change.shape),
                "dtype": change.dtype,
                "source": encode_layout(change.source),
                "target": encode_layout(change.target),
                "target_dtype": change.target_dtype,
            }
            for change in numbers
        ],
        **without_empty(bundles=bundles, recipes=list(map(encode_recipe, recipes))),
        "donate": problem.donate,
        "preallocated": problem.preallocated,
        "spare": problem.spare,
        "cluster": encode_cluster(problem.cluster),
    }


def decode_problem(document: Any) -> SyncProblem:
    stored = validate(_ProblemSchema, document)
    changes = [
        Change(tuple(c.shape), c.dtype, c.source.layout(), c.target.layout(), c.target_dtype)
        for c in stored.changes
    ]
    if any(number >= len(changes) for *_, number in stored.arrays):
        raise InputError(f"an array refers to a change beyond the {len(changes)} that are listed")
    arrays: list[AnyEntry] = [Entry(name, new, changes[i]) for name, new, i in stored.arrays]
    recipes = [each.recipe() for each in stored.recipes]
    for sources, targets, number in stored.bundles:
        if number >= len(recipes):
            raise InputError(
                f"a bundle refers to a recipe beyond the {len(recipes)} that are listed"
            )
        arrays.append(Bundle(tuple(sources), tuple(targets), recipes[number]))
    return SyncProblem(
        tuple(arrays),
        build_cluster(stored.cluster),
        stored.donate,
        stored.preallocated,
        stored.spare,
    )


def encode_schedule(schedule: SyncPlan) -> dict[str, Any]:
    return {
        "waves": list(schedule.waves),
        "routed_by": list(schedule.routed_by),
        "routings": [list(map(list, routing)) for routing in schedule.routings],
    }


def decode_schedule(document: Any) -> SyncPlan:
    stored = validate(_ScheduleSchema, document)
    routings = tuple(tuple(Route(*route) for route in routing) for routing in stored.routings)
    return SyncPlan(tuple(stored.routed_by), routings, tuple(stored.waves))
