"""The placement planner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Unpack

import networkx as nx

from shardplan.api.plans import require_problem
from shardplan.formats.files import StrPath, is_onnx
from shardplan.formats.onnx.stats import parse_budget
from shardplan.formats.plan import source_at
from shardplan.heuristics.placement.layers import has_layers
from shardplan.model.errors import InputError
from shardplan.model.placement.cluster_rules import with_cluster_rules
from shardplan.model.placement.problem import Objective, PlacementProblem
from shardplan.model.result import Result
from shardplan.planners.cluster_arguments import ClusterLike, load_cluster
from shardplan.planners.kind import Kind, json_exporter
from shardplan.planners.placement import benchmark_format as placement_benchmark
from shardplan.planners.placement import json_format as placement_json
from shardplan.planners.placement import networkx_format as placement_networkx
from shardplan.planners.placement.inputs import (
    PlacementResult,
    parse_objective,
    read_problem,
    read_start,
)
from shardplan.planners.placement.tables import generation_tables, placement_tables
from shardplan.solvers.core.driver import SolveOptions, solve
from shardplan.solvers.placement.planner import PLANNER


def place(
    input: StrPath | Mapping[str, Any] | PlacementProblem | nx.DiGraph,
    *,
    cluster: ClusterLike | None = None,
    memory: int | str | None = None,
    headroom: float | str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Sequence[Mapping[str, Any]] = (),
    context: int | None = None,
    prompt: int | None = None,
    new_tokens: int | None = None,
    shared_cache: bool = False,
    objective: str | None = None,
    contiguous: bool | None = None,
    stats: StrPath | None = None,
    profile: StrPath | Sequence[StrPath] | None = None,
    pins: Mapping[str, str] | None = None,
    colocate: Sequence[Sequence[str]] = (),
    start: StrPath | Mapping[str, str] | None = None,
    **options: Unpack[SolveOptions],
) -> PlacementResult:
    """Decides which device runs each node.

    Parameters
    ----------
    input
        An ONNX model, a problem or benchmark JSON or its content, a networkx graph or a problem.
    cluster
        Presets such as "t4+cpu", a TOML file or a `Cluster`. It replaces the input's own.
    memory
        Each accelerator's capacity, or ONNX Runtime's "limit,file" setting.
    headroom
        What to leave free on each accelerator: "10%" or a size.
    dims
        Sizes for the model's symbolic dims.
    shapes
        Several sets of sizes for one plan to serve. Each may also have a "name" and a "weight".
    context
        The most tokens that a decoder's KV cache will hold. It adds two shape sets: a prefill of
        `prompt` tokens (up to 512 by default), and a decode step, weighted by `new_tokens` (128).
    shared_cache
        Whether the runtime binds each past and present tensor to one buffer.
    objective
        "serial", "throughput" or "latency". The default is the input's own, or "serial".
    contiguous
        Whether the devices must form a pipeline.
    stats, profile
        ONNX Runtime's memory statistics and profile, which `profile` records. Each of several
        profiles times the shape set that it was recorded at.
    pins, colocate
        Node-name patterns to put on a named device, and lists of patterns to keep together.
    start
        A split, a plan file, or device names by node name. It becomes the baseline and warm
        start "start", and `method="start"` only scores it.
    """
    path = None if isinstance(input, Mapping | PlacementProblem | nx.Graph) else Path(input)
    source = source_at(path) if path else None
    if isinstance(memory, str) and "," in memory:
        memory, budget_stats = parse_budget(memory, path or Path())
        stats = stats or budget_stats
    if any(isinstance(group, str) for group in colocate):
        raise InputError("colocate takes a list of patterns for each group: [['a', 'b*']]")
    devices = None if cluster is None else load_cluster(cluster)
    goal = None if objective is None else parse_objective(objective)
    model = None
    if path and is_onnx(path):
        from shardplan.planners.placement.onnx.problem import OnnxProblem  # ONNX is slow to import.
        from shardplan.planners.placement.onnx.shape_sets import ShapeOptions

        if devices is None:
            raise InputError("a model needs a cluster, such as --cluster t4+cpu")
        shaping = ShapeOptions(dims or {}, shapes or (), context, prompt, new_tokens, shared_cache)
        profiles = [profile] if isinstance(profile, str | PathLike) else profile or []
        groups = (*devices.colocate, *colocate)
        pinned = [*devices.pins, *(pins or {}), *(name for group in groups for name in group)]
        model = OnnxProblem(path, devices, shaping, stats, profiles, pinned)
        problem = model.problem
    elif any((dims, shapes, context, prompt, new_tokens, shared_cache, stats, profile)):
        raise InputError(
            "dims, shapes, a context, statistics and profiles apply only to ONNX models"
        )
    else:
        problem = read_problem(path or input, devices, goal)
    devices = load_cluster(problem.cluster, memory=memory, headroom=headroom)
    problem = replace(
        problem,
        cluster=replace(
            devices,
            pins={**devices.pins, **(pins or {})},
            colocate=(*devices.colocate, *map(tuple, colocate)),
        ),
        objective=goal or problem.objective,
        contiguous=problem.contiguous if contiguous is None else contiguous,
    )
    if start is not None:
        given = read_start(problem, start)
        options["heuristics"] = {"start": lambda *_: given, **options.get("heuristics", {})}
    layered = replace(PLANNER, on_request=PLANNER.on_request - {"whole-layers"})
    result = solve(
        layered if has_layers(problem) else PLANNER, with_cluster_rules(problem), **options
    )
    return model.completed(result, source) if model and source else replace(result, source=source)


def assignment(result: PlacementResult) -> dict[str, str]:
    """A placement as device name by node name. It is empty if there is no plan."""
    require_problem(result, PlacementProblem)
    return placement_json.encode_placement(result.problem, result.plan) if result.plan else {}


def from_networkx(graph: nx.DiGraph, cluster: ClusterLike | None = None) -> PlacementProblem:
    """A problem from a graph whose nodes have a `time` and whose edges have a `size`."""
    return placement_networkx.from_networkx(
        graph, None if cluster is None else load_cluster(cluster)
    )


def to_networkx(placed: PlacementProblem | PlacementResult) -> nx.MultiDiGraph:
    """A problem as a graph. The nodes of a result's graph also have a `device`."""
    if not isinstance(placed, Result):
        return placement_networkx.to_networkx(placed)
    homes, graph = assignment(placed), placement_networkx.to_networkx(placed.problem)
    nx.set_node_attributes(graph, homes, "device")
    return graph


def _describe(problem: PlacementProblem) -> tuple[str, str]:
    names = {
        Objective.SERIAL: "predicted serial time",
        Objective.THROUGHPUT: "predicted time per sample",
        Objective.LATENCY: "predicted latency",
    }
    scope = " of a pipeline" if problem.contiguous else ""
    return names[problem.objective] + scope, problem.unit


def _for_models(name: str) -> Callable[..., Any]:
    """A function of `onnx_placement`, which is imported only when the function is called."""
    return lambda *arguments: resolve_name(f"shardplan.planners.placement.onnx.outputs:{name}")(
        *arguments
    )


KIND = Kind(
    PLANNER,
    encode_problem=placement_json.encode_problem,
    decode_problem=lambda stored, source: placement_json.decode_problem(stored.problem),
    encode_plan=placement_json.encode_placement,
    decode_plan=placement_json.decode_placement,
    describe=_describe,
    tables=placement_tables,
    exporters={
        "onnx": _for_models("export_parts"),
        "ort": _for_models("export_annotated"),
        "split": json_exporter(placement_benchmark.encode_split),
        "problem": json_exporter(lambda problem, _: placement_json.encode_problem(problem)),
    },
    run=_for_models("run_model"),
    detail_tables=generation_tables,
)
