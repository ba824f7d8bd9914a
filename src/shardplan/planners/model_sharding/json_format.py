"""The problem and the plan of a sharded model as plain data. The graph stays in its ONNX file."""

from collections.abc import Mapping
from functools import cache
from itertools import product
from typing import Any, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveInt

from shardplan.formats.cluster import ClusterSchema, build_cluster, encode_cluster
from shardplan.formats.schema import Schema, validate, without_empty
from shardplan.model.errors import InputError, located, unknown_name
from shardplan.model.model_sharding.dataflow import Dataflow
from shardplan.model.model_sharding.options import Options
from shardplan.model.model_sharding.problem import (
    Conversion,
    ModelShardingPlan,
    ModelShardingProblem,
    mesh_of,
)
from shardplan.model.model_sharding.rules import Rule, rule_name
from shardplan.model.model_sharding.strategies import Strategy
from shardplan.model.model_sharding.tiling import PARTIAL, Tiling
from shardplan.model.operators.graph import Value
from shardplan.model.result import Source
from shardplan.planners.model_sharding.inputs import open_sharded, sharded_graph
from shardplan.planners.reshard.json_format import decode_steps, encode_steps

T = TypeVar("T")


class ProblemSchema(Schema):
    cluster: ClusterSchema
    meshes: list[list[PositiveInt]] = Field(min_length=1)
    rules: dict[str, dict[str, str | None]] = Field(default_factory=dict)
    copies_views: bool = False
    measured: dict[str, dict[str, NonNegativeFloat]] = Field(default_factory=dict)


class ConversionSchema(Schema):
    to: str
    steps: Any


class PlanSchema(Schema):
    mesh: list[PositiveInt]
    operators: dict[str, str]
    layouts: dict[str, str]
    conversions: dict[str, ConversionSchema] = Field(default_factory=dict)
    fusions: dict[str, Any] = Field(default_factory=dict)


def encode_problem(problem: ModelShardingProblem) -> dict[str, Any]:
    """A user's rules are kept as the equation that they gave for each operator."""
    rules: dict[str, dict[str, str | None]] = {name: {} for name in problem.flow.added_rules}
    for task in problem.flow.tasks:
        rules.get(rule_name(task.operator), {})[task.operator.name] = task.rule
    return {
        "cluster": encode_cluster(problem.cluster),
        "meshes": [list(mesh.sizes) for mesh in problem.meshes],
        "rules": rules,
        "copies_views": problem.copies_views,
    } | without_empty(measured=problem.flow.measured)


def decode_problem(document: Any, source: Source, plan: Any) -> ModelShardingProblem:
    """Reads the graph from `source`, keeping whole the operators that `plan` names."""

    def recorded(equations: Mapping[str, str | None]) -> Rule:
        return lambda site: equations.get(site.operator.name)

    schema = validate(ProblemSchema, document)
    cluster = build_cluster(schema.cluster)
    operators = () if plan is None else validate(PlanSchema, plan).operators
    model = open_sharded(source, [*operators, *schema.rules])
    graph = sharded_graph(model, source.dims, schema.copies_views, source.settings.get("context"))
    rules = {name: recorded(equations) for name, equations in schema.rules.items()}
    flow = Dataflow(graph, rules, schema.measured)
    meshes = tuple(mesh_of(sizes, len(cluster)) for sizes in schema.meshes)
    return ModelShardingProblem(flow, cluster, meshes, schema.copies_views)


def encode_plan(problem: ModelShardingProblem, plan: ModelShardingPlan) -> dict[str, Any]:
    options, values = problem.options[plan.mesh], problem.flow.graph.values
    names = [task.operator.name for task in problem.flow.tasks]
    return {
        "mesh": list(plan.mesh.sizes),
        "operators": {
            names[i]: options.describe(i, strategy) for i, strategy in enumerate(plan.strategies)
        },
        "layouts": {
            n: str(options.layout(tiling, values[n])) for n, tiling in plan.origins.items()
        },
        "conversions": {
            name: {"to": str(options.layout(target, values[name])), "steps": encode_steps(steps)}
            for name, (target, steps) in plan.conversions.items()
        },
        "fusions": {names[task]: encode_steps((step,))[0] for task, step in plan.fusions.items()},
    }


def decode_plan(problem: ModelShardingProblem, document: Any) -> ModelShardingPlan:
    schema, flow = validate(PlanSchema, document), problem.flow
    mesh = mesh_of(schema.mesh, len(problem.cluster))
    options = _named("mesh", str(mesh), {str(known): o for known, o in problem.options.items()})
    tasks = {task.operator.name: index for index, task in enumerate(flow.tasks)}
    tensors = {name: tensor.value for name, tensor in flow.tensors.items()}
    origins = {name: flow.graph.values[name] for name in (*flow.weights, *flow.graph.inputs)}

    @cache
    def choices(twin: int) -> dict[str, Strategy]:
        return {
            _squeezed(options.describe(twin, strategy)): strategy
            for strategy in options.strategies(twin)
        }

    strategies = {}
    for name, text in schema.operators.items():
        task = _named("operator", name, tasks)
        with located(name):
            strategies[task] = _named("strategy", _squeezed(text), choices(flow.twins[task]))
    if missing := [name for name in tasks if name not in schema.operators]:
        raise InputError(f"the operator {missing[0]!r} has no strategy")
    return ModelShardingPlan(
        mesh,
        tuple(strategies[task] for task in range(len(tasks))),
        {
            name: _tiling(options, text, _named("input or weight", name, origins))
            for name, text in schema.layouts.items()
        },
        {
            name: Conversion(
                _tiling(options, entry.to, _named("tensor", name, tensors)),
                decode_steps(entry.steps),
            )
            for name, entry in schema.conversions.items()
        },
        {_named("operator", n, tasks): decode_steps([s])[0] for n, s in schema.fusions.items()},
    )


def _tiling(options: Options, text: str, value: Value) -> Tiling:
    known = product(range(PARTIAL, len(value.shape)), repeat=len(options.mesh.sizes))
    with located(value.name):
        texts = {_squeezed(str(options.layout(tiling, value))): tiling for tiling in known}
        return _named("layout", _squeezed(text), texts)


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _named(what: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise InputError(unknown_name(what, name, known))
    return known[name]
