"""The reshard planner for one array."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from shardplan.api.clusters import ClusterLike, load_cluster
from shardplan.api.kinds import Kind, Table
from shardplan.api.plans import AnyResult, with_plan
from shardplan.formats import reshard_json
from shardplan.formats.files import StrPath, read_json, reading, sha256, write_json
from shardplan.formats.shardings import encode_layout
from shardplan.model.errors import InputError
from shardplan.model.reshard.bounds import byte_floor
from shardplan.model.reshard.evaluate import step_costs, tile_bytes
from shardplan.model.reshard.layout import Layout
from shardplan.model.reshard.problem import Objective, ReshardProblem
from shardplan.model.reshard.steps import Step, Steps
from shardplan.model.reshard.transfers import exchanges
from shardplan.model.result import Result, Source
from shardplan.model.units import format_bytes, format_seconds
from shardplan.runtime.backends import open_backend
from shardplan.runtime.compare import RunOptions, RunReport, compare
from shardplan.runtime.reductions import Array
from shardplan.runtime.sharded import (
    ShardedArray,
    apply_steps,
    checked_input,
    require_memory,
    sample,
)
from shardplan.solvers.driver import SolveOptions, solve
from shardplan.solvers.reshard.planner import PLANNER

ReshardResult = Result[ReshardProblem, Steps]


def reshard(
    input: StrPath | Mapping[str, Any] | ReshardProblem,
    *,
    cluster: ClusterLike | None = None,
    memory: int | str | None = None,
    headroom: float | str | None = None,
    dims: Mapping[str, int] | None = None,
    objective: str | None = None,
    collectives_only: bool | None = None,
    **options: Unpack[SolveOptions],
) -> AnyResult:
    """Finds the cheapest steps from one layout to another that fit in memory.

    Parameters
    ----------
    input
        A problem JSON, its content or a problem. `source` and `target` may also be `Layout`s or
        JAX shardings.
    cluster
        Presets such as "2x8xh100", a TOML file or a `Cluster`. The default has uniform links.
    memory, headroom
        Each accelerator's capacity, and what to leave free of it: "10%" or a size.
    dims
        Sizes for names in the shape.
    objective
        "time" (the default), or "bytes" for what the busiest device receives.
    collectives_only
        Whether to rule out direct sends, and with them going in chunks.
    """
    devices = None if cluster is None else load_cluster(cluster)
    source = None
    if isinstance(input, ReshardProblem):
        problem = replace(input, cluster=devices or input.cluster)
    elif isinstance(input, Mapping):
        problem = reshard_json.decode_problem(dict(input), devices, dims)
    else:
        path = Path(input)
        source = Source(path.absolute(), sha256(path), dict(dims or {}))
        with reading(path):
            problem = reshard_json.decode_problem(read_json(path), devices, dims)
    problem = replace(
        problem,
        cluster=load_cluster(problem.cluster, memory=memory, headroom=headroom),
        objective=Objective(objective or problem.objective),
        collectives_only=problem.collectives_only if collectives_only is None else collectives_only,
    )
    return replace(solve(PLANNER, problem, **options), source=source)


def intermediates(plan: ReshardResult | StrPath) -> list[dict[str, Any]]:
    """The layouts between source and target, each as plain `mesh`, `devices` and `spec`."""
    result = with_plan(plan)
    if result.planner != PLANNER.name:
        raise InputError(f"a {result.planner} plan has no intermediate layouts")
    return [encode_layout(step.layout) for step in (result.plan or ())[:-1]]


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
        format_bytes(np.max(sum(cost.received for cost in costs))),
        format_bytes(np.max(sum(cost.sent for cost in costs))),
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


def _export_transfers(result: ReshardResult, steps: Steps, path: Path) -> list[str]:
    lowered = exchanges(result.problem.shape, result.problem.source, steps)
    protect = [result.source.path] if result.source else []
    write_json(path, reshard_json.encode_exchanges(lowered), protect)
    return []


def _run(result: ReshardResult, steps: Steps, options: RunOptions) -> RunReport:
    problem, planned = result.problem, PLANNER.evaluate(result.problem, steps).memory
    require_memory(3 * sum(planned.values()) + 32 * math.prod(problem.shape))
    name, array = _input(problem, options)
    backend = open_backend(options.backend, problem.cluster)
    source, expected = (
        ShardedArray.split(array, layout, options.seed)
        for layout in (problem.source, problem.target)
    )
    moved = apply_steps(backend, source, steps, problem.target)
    outputs = {name: np.asarray(moved)}
    details = {
        "peak_memory": max(backend.usage.peak_memory),
        "planned_peak_memory": max(planned.values()),
    }
    matches = moved.same_bits(expected)
    error = 0.0 if matches else compare(outputs, {name: array})[1]
    return RunReport(matches, error, backend.usage.collectives, outputs, details)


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
    decode_problem=lambda document, source: reshard_json.decode_problem(document),
    encode_plan=lambda problem, steps: reshard_json.encode_steps(steps),
    decode_plan=lambda problem, document: reshard_json.decode_steps(document),
    describe=_describe,
    tables=_tables,
    exporters={"transfers": _export_transfers},
    run=_run,
)
