"""Placement of ONNX models: building the problem, measuring, exporting and running."""

from collections.abc import Mapping
from pathlib import Path

from shardplan.formats.arrays import Arrays, read_arrays
from shardplan.formats.files import StrPath
from shardplan.formats.onnx.annotate import write_annotated
from shardplan.formats.onnx.graph import to_graph
from shardplan.formats.onnx.measurements import match_charges, match_times
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.parts import MANIFEST, write_parts
from shardplan.formats.onnx.profile import read_profile
from shardplan.formats.onnx.stats import read_stats
from shardplan.model.cluster import Cluster
from shardplan.model.errors import InputError, some_of
from shardplan.model.placement.build import from_graph, with_accounting
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Result, Source
from shardplan.model.units import format_bytes
from shardplan.model.work import RULES
from shardplan.runtime import profiling
from shardplan.runtime.compare import RunOptions, RunReport
from shardplan.runtime.inputs import make_inputs
from shardplan.runtime.placement import run_placement

PlacementResult = Result[PlacementProblem, Placement]


def is_onnx(path: Path) -> bool:
    """Every input that is not named as JSON is read as ONNX."""
    return not path.name.lower().endswith((".json", ".json.gz"))


def read_onnx_problem(
    path: Path,
    cluster: Cluster,
    dims: Mapping[str, int],
    stats: StrPath | None,
    profile: StrPath | None,
) -> tuple[PlacementProblem, list[str]]:
    """The problem, and notes on what could not be matched or priced."""
    model = OnnxModel(path)
    events = None if profile is None else read_profile(Path(profile))
    times, notes = match_times(model, events) if events else ({}, [])
    graph = to_graph(model, dims, events)
    for kind in times.keys() - {device.kind for device in cluster.devices}:
        notes.append(f"the profile's {kind} times are unused: the cluster has no {kind} device")
    if unpriced := sorted({op.op_type for op in graph.operators} - RULES.keys()):
        notes.append(f"priced by a fallback of one operation per element: {some_of(unpriced, 20)}")
    problem = from_graph(graph, cluster, times)
    if stats is None:
        return problem, notes
    charges, unmatched = match_charges(model, read_stats(Path(stats)))
    accounted = with_accounting(problem, charges)
    return accounted, notes + unmatched + _hidden_weights(problem, accounted)


def profile(
    model: StrPath,
    folder: StrPath,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Arrays | StrPath | None = None,
    runs: int = 5,
    threads: int = 0,
    seed: int = 0,
) -> tuple[Path, Path]:
    """Runs a model on this CPU, and returns the files to pass as `stats` and `profile`.

    `threads` is ONNX Runtime's intra-op thread count, where 0 means one per core.
    """
    opened = OnnxModel(Path(model))
    opened.require_weights()
    given = inputs if inputs is None or isinstance(inputs, Mapping) else read_arrays(Path(inputs))
    arrays = make_inputs(opened, dims or {}, given, seed)
    profiling.record(opened.path, arrays, Path(folder), runs, threads)
    return Path(folder, profiling.STATS), Path(folder, profiling.PROFILE)


def export_parts(result: PlacementResult, placement: Placement, folder: Path) -> list[str]:
    source = _model_of(result)
    manifest = write_parts(source.path, source.dims, result.problem, placement, folder)
    return [f"{folder / MANIFEST} lists {len(manifest['parts'])} parts in run order"]


def export_annotated(result: PlacementResult, placement: Placement, path: Path) -> list[str]:
    problem = result.problem
    path = path if path.suffix.lower() == ".onnx" else path / "model.onnx"
    homes = {node.name: device for node, device in zip(problem.nodes, placement, strict=True)}
    settings = write_annotated(_model_of(result).path, problem.cluster, homes, path)
    lines = [
        f"load {path} with this session setting:",
        *(f"{k} = {v}" for k, v in settings.items()),
    ]
    if sum(problem.cluster.devices[device].kind == "gpu" for device in set(placement)) > 1:
        lines.append("one session drives only one CUDA device; for several, use --format onnx")
    return lines


def run_model(result: PlacementResult, placement: Placement, options: RunOptions) -> RunReport:
    return run_placement(_model_of(result), result.problem, placement, options)


def _model_of(result: PlacementResult) -> Source:
    if result.source is None or not is_onnx(result.source.path):
        raise InputError("this plan was not made from an ONNX model, so it has no model to split")
    return result.source


def _hidden_weights(problem: PlacementProblem, accounted: PlacementProblem) -> list[str]:
    """Warns of nodes that are charged less than their weights, which is what prepacking causes."""
    sizes, held = problem.workloads[0].sizes, accounted.workloads[0].held
    missing = sum(
        int(sizes[index])
        for index, tensor in enumerate(problem.tensors)
        if tensor.resident and sizes[index] > max(2**16, held[list(tensor.readers)].sum())
    )
    if not missing:
        return []
    return [
        f"the statistics leave out at least {format_bytes(missing)} of weights, so the plan may "
        "not fit: record them with prepacking off, as `shardplan profile` does"
    ]
