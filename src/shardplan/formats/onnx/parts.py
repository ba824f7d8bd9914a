"""Writes a placed model as sub-models that stock ONNX Runtime loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from shardplan.formats.files import dump_json, staged
from shardplan.formats.onnx.bindings import cache_bindings
from shardplan.formats.onnx.model import OnnxModel, needs, save_model
from shardplan.formats.onnx.shapes import infer_shapes
from shardplan.model.errors import InputError
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.placement.segments import segments
from shardplan.model.result import Source

MANIFEST = "manifest.json"


def write_parts(
    source: Source,
    problem: PlacementProblem,
    placement: Placement,
    folder: Path,
    only: int | None = None,
) -> dict[str, Any]:
    """Writes the manifest and the parts, of all devices or `only` one. Returns the manifest."""
    model = OnnxModel(source.path)
    model.require_weights()
    cache = cache_bindings(model, source, problem, placement)
    _declare_types(model, source.dims)
    nodes = model.placed_nodes(problem)
    runs = [
        (device, [nodes[index] for index in members])
        for device, members in segments(problem, placement)
    ]
    # An output that no node computes, such as an input handed through, rides on the last part.
    loose = [value for value in model.graph.outputs if value.producer() is None]
    parts: list[dict[str, Any]] = []
    with staged(folder, protect=model.files) as scratch:
        for device, members, inputs, outputs in _boundaries(model, runs, loose):
            name = f"part{len(parts):03}.onnx"
            if only in (None, device):
                save_model(_extract(model, inputs, outputs), scratch / name)
            parts.append(
                {
                    "file": name,
                    "device": problem.cluster.names[device],
                    "nodes": len(members),
                    "inputs": [value.name for value in inputs],
                    "outputs": [value.name for value in outputs],
                }
            )
        manifest = {
            "format": "shardplan-parts",
            "version": 1,
            "inputs": [value.name for value in model.inputs],
            "outputs": [value.name for value in model.graph.outputs],
            "parts": parts,
            **({"cache": cache} if cache else {}),
        }
        dump_json(scratch / MANIFEST, manifest)
    return manifest


def _boundaries(
    model: OnnxModel, runs: list[tuple[int, list[ir.Node]]], loose: list[ir.Value]
) -> list[tuple[int, list[ir.Node], list[ir.Value], list[ir.Value]]]:
    """Each run that something depends on, with what it takes and what it must hand on."""
    wanted = set(model.graph.outputs)
    parts: list[tuple[int, list[ir.Node], list[ir.Value], list[ir.Value]]] = []
    for device, members in reversed(runs):
        extra = [] if parts else loose
        made = [value for node in members for value in node.outputs]
        if outputs := [value for value in made if value in wanted] + extra:
            used = dict.fromkeys([*(value for node in members for value in needs(node)), *extra])
            own = set(made)
            inputs = [value for value in used if value not in own and value not in model.storage]
            wanted.update(inputs)
            parts.append((device, members, inputs, outputs))
    return parts[::-1]


def _declare_types(model: OnnxModel, dims: Mapping[str, int]) -> None:
    """Gives inner tensors a type and a rank but no sizes, so that the parts stay dynamic."""
    inferred = model.copy()
    infer_shapes(inferred, dims)
    for node, twin in zip(model.graph, inferred.graph, strict=True):
        for value, known in zip(node.outputs, twin.outputs, strict=True):
            if not value.is_graph_output():
                value.type = known.type
                value.shape = None if known.shape is None else ir.Shape([None] * len(known.shape))


def _extract(model: OnnxModel, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    for value in (*inputs, *outputs):
        if value.type is None:
            raise InputError(
                f"tensor {value.name!r} crosses between devices, but its type is unknown; "
                "declare it in the model, or colocate its producer and readers"
            )
    return ir.Model(
        ir.convenience.extract(model.graph, inputs, outputs),
        ir_version=max(4, model.ir.ir_version),  # Before 4, initializers had to be inputs too.
        producer_name="shardplan",
        functions=list(model.ir.functions.values()),
    )
