"""Sharding of ONNX models: building the problem, and what can be done with its plans."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from shardplan.api.kinds import Kind
from shardplan.api.model_tables import model_tables
from shardplan.formats import model_plan_json
from shardplan.formats.onnx.graph import to_graph
from shardplan.formats.onnx.model import OnnxModel, model_file
from shardplan.formats.onnx.parts import MANIFEST
from shardplan.formats.onnx.rank_parts import write_rank_parts
from shardplan.formats.onnx.sharding_specs import write_sharding_specs
from shardplan.formats.plan import verify_source
from shardplan.model.cluster import Cluster
from shardplan.model.errors import InputError, some_of, unknown_name
from shardplan.model.result import Result, Source
from shardplan.model.sharding.dataflow import Dataflow
from shardplan.model.sharding.model_problem import (
    ModelPlan,
    ModelProblem,
    all_meshes,
    mesh_devices,
    mesh_of,
)
from shardplan.model.sharding.rules import Rule, rule_name
from shardplan.runtime.compare import RunOptions, RunReport
from shardplan.runtime.model_sharding import run_sharded
from shardplan.solvers.driver import SolveOptions, solve
from shardplan.solvers.sharding.model_planner import PLANNER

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
    flow = Dataflow(to_graph(OnnxModel(source.path), source.dims), rules)
    result = solve(PLANNER, ModelProblem(flow, devices, meshes), **options)
    return replace(result, source=source, notes=(*_notes(flow), *result.notes))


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


def _decode_problem(document: Any, source: Source | None) -> ModelProblem:
    verify_source(model := _model(source))
    return model_plan_json.decode_problem(document, to_graph(OnnxModel(model.path), model.dims))


def _export_parts(result: ModelResult, plan: ModelPlan, folder: Path) -> list[str]:
    model = _model(result.source)
    manifest = write_rank_parts(model.path, model.dims, result.problem, plan, folder)
    parts, collectives = len(manifest["parts"]), len(manifest["collectives"])
    return [f"{folder / MANIFEST} lists {parts} parts and {collectives} collectives in run order"]


def _export_annotated(result: ModelResult, plan: ModelPlan, path: Path) -> list[str]:
    path = model_file(path)
    write_sharding_specs(_model(result.source).path, result.problem, plan, path)
    return [f"wrote {path}"]


def _run(result: ModelResult, plan: ModelPlan, options: RunOptions) -> RunReport:
    return run_sharded(_model(result.source), result.problem, plan, options)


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
)
