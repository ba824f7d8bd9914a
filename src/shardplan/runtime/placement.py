"""Runs a placed model part by part."""

import tempfile
from pathlib import Path
from typing import Any

from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.parts import write_parts
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Source
from shardplan.runtime.compare import RunOptions, RunReport, compare
from shardplan.runtime.inputs import make_inputs
from shardplan.runtime.session import Session


def run_placement(
    source: Source, problem: PlacementProblem, placement: Placement, options: RunOptions
) -> RunReport:
    """Runs the exported parts in order, and compares their outputs with the whole model's."""
    inputs = make_inputs(OnnxModel(source.path), source.dims, options.inputs, options.seed)
    tensors: dict[str, Any] = dict(inputs)
    holders: dict[str, set[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_parts(source.path, source.dims, problem, placement, Path(folder))
        for part in manifest["parts"]:
            for name in holders.keys() & part["inputs"]:
                holders[name].add(part["device"])
            tensors |= Session(Path(folder, part["file"])).run(tensors)
            holders |= {name: {part["device"]} for name in part["outputs"]}
    outputs = {name: tensors[name] for name in manifest["outputs"]}
    matches, error = compare(outputs, Session(source.path).run(inputs))
    sends = sum(len(devices) - 1 for devices in holders.values())
    return RunReport(matches, error, {"send": sends} if sends else {}, outputs)
