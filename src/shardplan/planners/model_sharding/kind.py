"""Sharding of ONNX models: building the problem, and what can be done with its plans."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from shardplan.formats.onnx.graph import container_notes
from shardplan.formats.onnx.model import OnnxModel, model_file
from shardplan.formats.plan import PlanSchema, verify_source
from shardplan.model.errors import InputError, some_of, unknown_name
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.model_sharding.dataflow import Dataflow
from shardplan.model.model_sharding.evaluate import forecast
from shardplan.model.model_sharding.problem import (
    ModelPlan,
    ModelProblem,
    all_meshes,
    mesh_devices,
    mesh_of,
)
from shardplan.model.model_sharding.rules import Rule, rule_name
from shardplan.model.result import Result, Source
from shardplan.planners.fallbacks import fallback_report
from shardplan.planners.kind import Kind, Prices
from shardplan.planners.model_sharding import json_format as model_plan_json
from shardplan.planners.model_sharding import prices as model_prices
from shardplan.planners.model_sharding.inputs import open_sharded, read_for_sharding, sharded_graph
from shardplan.planners.model_sharding.rank_parts import write_rank_parts
from shardplan.planners.model_sharding.run import run_sharded
from shardplan.planners.model_sharding.sharding_specs import write_sharding_specs
from shardplan.planners.model_sharding.tables import model_tables
from shardplan.planners.placement.onnx.parts import MANIFEST
from shardplan.runtime.compare import RunOptions, RunReport
from shardplan.solvers.core.driver import SolveOptions, solve
from shardplan.solvers.model_sharding.planner import PLANNER

ModelResult = Result[ModelProblem, ModelPlan]
MeshLike = str | int | Sequence[int]


def shard_model(
    source: Source,
    cluster: Cluster,
    mesh: MeshLike | None,
    rules: Mapping[str, Rule],
    **options: Unpack[SolveOptions],
) -> ModelResult:
    """Shards an ONNX model. `shard` describes the arguments."""
    devices = mesh_devices(cluster)
    meshes = (
        all_meshes(len(devices)) if mesh is None else (mesh_of(mesh_sizes(mesh), len(devices)),)
    )
    source, model = read_for_sharding(source, kept=rules)
    flow = Dataflow(sharded_graph(model, source.dims), rules)
    result = solve(PLANNER, ModelProblem(flow, devices, meshes), **options)
    compute = forecast(result.problem, result.plan).compute if result.plan else []
    operators = [task.operator for task in flow.tasks]
    details, guesses = fallback_report(operators, compute, sum(compute) if result.plan else None)
    notes = (*_model_notes(model), *_notes(flow), *guesses, *result.notes)
    return replace(result, source=source, notes=notes, details=details)


def mesh_sizes(mesh: MeshLike) -> list[int]:
    text = (
        str(mesh)
        if isinstance(mesh, str) or not isinstance(mesh, Iterable)
        else "x".join(map(str, mesh))
    )
    sizes = [size.strip() for size in re.split("[x*,]", text.lower())]
    if not all(size.isdecimal() and len(size) < 10 for size in sizes):
        raise InputError(f"a mesh is written like 8 or 2x4, not {text!r}")
    return [int(size) for size in sizes]


def _model_notes(model: OnnxModel) -> list[str]:
    notes = container_notes(model)
    for name, taken in model.when.items():
        other = "a past of length 0" if taken else "a past"
        notes.append(f"the plan serves {name} = {taken}; shard again with {other} for the other")
    return notes


def _notes(flow: Dataflow) -> list[str]:
    present = {rule_name(task.operator) for task in flow.tasks}
    notes = [
        f"a rule is unused: {unknown_name('operator', name, sorted(present))}"
        for name in flow.added_rules
        if name not in present
    ]
    if unruled := Counter(rule_name(task.operator) for task in flow.tasks if not task.rule):
        counts = (f"{count} {name}" for name, count in unruled.most_common())
        notes.append(f"replicated for want of a sharding rule: {some_of(counts, len(unruled))}")
    return notes


def _model(source: Source | None) -> Source:
    if source is None:
        raise InputError("the plan does not say which model it shards")
    return source


def _decode_problem(stored: PlanSchema, source: Source | None) -> ModelProblem:
    verify_source(model := _model(source))
    return model_plan_json.decode_problem(stored.problem, model, stored.plan)


def _open(result: ModelResult) -> OnnxModel:
    flow = result.problem.flow
    names = [*(task.operator.name for task in flow.tasks), *flow.added_rules]
    return open_sharded(_model(result.source), names)


def _export_parts(result: ModelResult, plan: ModelPlan, folder: Path) -> list[str]:
    dims = _model(result.source).dims
    manifest, notes = write_rank_parts(_open(result), dims, result.problem, plan, folder)
    contents = f"{len(manifest['parts'])} parts and {len(manifest['collectives'])} collectives"
    return [f"{folder / MANIFEST} lists {contents} in run order", *notes]


def _export_annotated(result: ModelResult, plan: ModelPlan, path: Path) -> list[str]:
    path = model_file(path)
    notes = write_sharding_specs(_open(result), result.problem, plan, path)
    return [f"wrote {path}", *notes]


def _run(result: ModelResult, plan: ModelPlan, options: RunOptions) -> RunReport:
    return run_sharded(_open(result), _model(result.source).dims, result.problem, plan, options)


KIND = Kind(
    PLANNER,
    encode_problem=model_plan_json.encode_problem,
    decode_problem=_decode_problem,
    encode_plan=model_plan_json.encode_plan,
    decode_plan=model_plan_json.decode_plan,
    describe=lambda problem: ("predicted time", "s"),
    tables=model_tables,
    exporters={"onnx": _export_parts, "annotated": _export_annotated},
    run=_run,
    prices=Prices(
        model_prices.encode_prices, model_prices.with_prices, model_prices.version_1_prices
    ),
)
