"""The reshard planner, and what can be done with its plans for one array."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from shardplan.api.plans import AnyResult
from shardplan.formats.files import StrPath, content_of
from shardplan.formats.free_memory import require_memory
from shardplan.formats.plan import source_at
from shardplan.formats.quantities import parse_bytes
from shardplan.model.communication.collectives import MAX_RANKS
from shardplan.model.errors import InputError
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.layouts.layout import Layout
from shardplan.model.reshard.bounds import byte_floor
from shardplan.model.reshard.evaluate import step_costs, tile_bytes
from shardplan.model.reshard.problem import Objective, ReshardProblem
from shardplan.model.reshard.steps import Step, Steps
from shardplan.model.reshard.transfers import exchanges
from shardplan.model.result import Result
from shardplan.model.units import format_bytes, format_seconds
from shardplan.model.weight_sync.problem import ManyProblem
from shardplan.planners.cluster_arguments import ClusterLike, load_cluster
from shardplan.planners.kind import Kind, Table, json_exporter
from shardplan.planners.reshard import json_format as reshard_json
from shardplan.planners.weight_sync.inputs import decode_model, is_model
from shardplan.runtime.backends import open_backend
from shardplan.runtime.compare import RunOptions, RunReport
from shardplan.runtime.reductions import Array
from shardplan.runtime.shard_check import TOO_LARGE, checked_input, report, sample
from shardplan.runtime.sharded_array import ShardedArray, apply_steps
from shardplan.solvers.core.driver import SolveOptions, solve
from shardplan.solvers.reshard.planner import PLANNER
from shardplan.solvers.weight_sync import planner as many_planner

ReshardResult = Result[ReshardProblem, Steps]


def reshard(
    input: StrPath | Mapping[str, Any] | ReshardProblem | ManyProblem,
    *,
    cluster: ClusterLike | None = None,
    memory: int | str | None = None,
    headroom: float | str | None = None,
    dims: Mapping[str, int] | None = None,
    objective: str | None = None,
    collectives_only: bool | None = None,
    donate: bool | None = None,
    spare: int | str | None = None,
    **options: Unpack[SolveOptions],
) -> AnyResult:
    """Finds the cheapest way from one layout to another that fits, for one array or for many.

    Parameters
    ----------
    input
        A problem JSON, its content or a problem. Content may also hold `Layout`s, JAX shardings
        and arrays. With the key "arrays", it describes many arrays.
    cluster
        Presets such as "2x8xh100", a TOML file or a `Cluster`. The default has uniform links.
    memory, headroom
        Each accelerator's capacity, and what to leave free of it: "10%" or a size.
    dims
        Sizes for names in a shape.
    objective
        "time" (the default) or, for one array, "bytes" for what the busiest device receives.
    collectives_only
        For one array, whether to rule out direct sends, and with them going in chunks.
    donate
        For many arrays, whether each source is freed once it is sent. One array's always is.
    spare
        For many arrays, the memory that each device has beside its tiles.
    """
    path = None if isinstance(input, Mapping | ReshardProblem | ManyProblem) else Path(input)
    source = source_at(path, dims) if path else None
    devices = None if cluster is None else load_cluster(cluster)
    problem, notes = _read(input, path.parent if path else Path(), devices, dims or {})
    devices = load_cluster(devices or problem.cluster, memory=memory, headroom=headroom)
    if len(devices) > MAX_RANKS:
        raise InputError(f"a reshard may have {MAX_RANKS:,} devices, not {len(devices):,}")
    result: AnyResult
    if isinstance(problem, ManyProblem):
        if collectives_only or Objective(objective or "time") is not Objective.TIME:
            raise InputError("many arrays always go by sends, in the least predicted time")
        changes = _given(donate=donate, spare=None if spare is None else parse_bytes(spare))
        result = solve(
            many_planner.PLANNER, replace(problem, cluster=devices, **changes), **options
        )
    else:
        if _given(donate=donate, spare=spare):
            raise InputError("donate and spare apply to many arrays; for one, give the memory")
        changes = _given(
            objective=objective and Objective(objective), collectives_only=collectives_only
        )
        result = solve(PLANNER, replace(problem, cluster=devices, **changes), **options)
    return replace(result, source=source, notes=(*notes, *result.notes))


def _read(
    input: Any, folder: Path, cluster: Cluster | None, dims: Mapping[str, int]
) -> tuple[ReshardProblem | ManyProblem, list[str]]:
    if isinstance(input, ReshardProblem | ManyProblem):
        return input, []
    with content_of(input) as document:
        if is_model(document):
            return decode_model(document, folder, cluster, dims)
        return reshard_json.decode_problem(document, cluster, dims), []


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _describe(problem: ReshardProblem) -> tuple[str, str]:
    if problem.objective is Objective.TIME:
        return "predicted time", "s"
    return "bytes to the busiest device", "bytes"


def _tables(problem: ReshardProblem, steps: Steps) -> list[Table]:
    costs, start = step_costs(problem, steps), tile_bytes(problem, problem.source).max()
    rows = [
        ("source", *_layout_cells(problem, problem.source), "", "", "", "", format_bytes(start))
    ]
    rows += [
        (
            _step_name(step),
            *_layout_cells(problem, step.layout),
            format_bytes(cost.received.max()),
            format_bytes(cost.sent.max()),
            f"{cost.messages:,}",
            format_seconds(cost.seconds),
            format_bytes(cost.memory.max()),
        )
        for step, cost in zip(steps, costs, strict=True)
    ]
    total = (
        format_bytes(int(np.max(sum(cost.received for cost in costs)))),
        format_bytes(int(np.max(sum(cost.sent for cost in costs)))),
        f"{sum(cost.messages for cost in costs):,}",
        format_seconds(sum(cost.seconds for cost in costs)),
        format_bytes(max([start, *(cost.memory.max() for cost in costs)])),
    )
    rows += [("total", "", "", *total)]
    rows += [("byte floor", "", "", format_bytes(byte_floor(problem)), "", "", "", "")]
    figures = ("received", "sent", "messages", "predicted time", "peak memory")
    return [Table("Steps", ("step", "mesh", "layout", *figures), rows)]


def _step_name(step: Step) -> str:
    if step.kind.in_groups:
        return f"{step.kind} of {len(step.groups[0])}"
    return f"{step.kind} in {step.rounds} rounds" if step.rounds > 1 else str(step.kind)


def _layout_cells(problem: ReshardProblem, layout: Layout) -> tuple[str, str]:
    return str(layout.mesh), str(layout.with_rank(len(problem.shape)))


def _transfers(problem: ReshardProblem, steps: Steps) -> dict[str, Any]:
    return {"steps": reshard_json.encode_exchanges(exchanges(problem.shape, problem.source, steps))}


def _run(result: ReshardResult, steps: Steps, options: RunOptions) -> RunReport:
    problem, planned = result.problem, PLANNER.evaluate(result.problem, steps).memory
    require_memory(3 * sum(planned.values()) + 32 * math.prod(problem.shape), TOO_LARGE)
    name, array = _input(problem, options)
    backend = open_backend(options.backend, problem.cluster)
    source, expected = (
        ShardedArray.split(array, layout, options.seed)
        for layout in (problem.source, problem.target)
    )
    moved = apply_steps(backend, problem, steps, source)
    return report({name: moved}, {name: expected}, backend.usage, planned)


def _input(problem: ReshardProblem, options: RunOptions) -> tuple[str, Array]:
    if options.inputs is None:
        return "array", sample(problem.shape, problem.dtype, np.random.default_rng(options.seed))
    if len(options.inputs) != 1:
        raise InputError(f"a reshard takes one input array, not {len(options.inputs)}")
    ((name, array),) = options.inputs.items()
    return name, checked_input(name, array, problem.shape, problem.dtype)


KIND = Kind(
    PLANNER,
    encode_problem=reshard_json.encode_problem,
    decode_problem=lambda stored, source: reshard_json.decode_problem(stored.problem),
    encode_plan=lambda problem, steps: reshard_json.encode_steps(steps),
    decode_plan=lambda problem, document: reshard_json.decode_steps(document),
    describe=_describe,
    tables=_tables,
    exporters={"transfers": json_exporter(_transfers)},
    run=_run,
)
