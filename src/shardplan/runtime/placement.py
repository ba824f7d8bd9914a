"""Runs a placed model with one rank for each device."""

import pickle
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.parts import write_parts
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Source
from shardplan.runtime.backends import open_backend
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.compare import RunOptions, RunReport, compare
from shardplan.runtime.inputs import make_inputs
from shardplan.runtime.session import Session

Tensors = dict[str, Any]

_PICKLED = np.dtype("V1")
"""Marks the bytes of what is no plain array: a sequence, a map, an optional or text."""


def run_placement(
    source: Source, problem: PlacementProblem, placement: Placement, options: RunOptions
) -> RunReport:
    """Runs the exported parts, and compares their outputs with the whole model's."""
    backend, devices = open_backend(options.backend, problem.cluster), problem.cluster.names
    inputs = make_inputs(OnnxModel(source.path), source.dims, options.inputs, options.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = write_parts(source.path, source.dims, problem, placement, folder)
        feeds = [_taken_by(device, manifest, inputs) for device in devices]
        by_rank = backend.run(partial(_run_once, folder, manifest, devices), feeds)
    computed = {name: tensor for own in by_rank for name, tensor in own.items()}
    outputs = {name: computed[name] for name in manifest["outputs"]}
    matches, error = backend.once(lambda: compare(outputs, Session(source.path).run(inputs)))
    return RunReport(matches, error, backend.usage.collectives, outputs)


class RankParts:
    """One rank's share of a placed model. It loads only the parts on its own device."""

    def __init__(
        self, world: Communicator, folder: Path, manifest: Mapping[str, Any], devices: Sequence[str]
    ) -> None:
        self._world, self._outputs = world, manifest["outputs"]
        self._parts = [(devices.index(part["device"]), part) for part in manifest["parts"]]
        self._sessions = {
            part["file"]: Session(folder / part["file"])
            for rank, part in self._parts
            if rank == world.rank
        }

    def run(self, feeds: Tensors) -> Tensors:
        """Runs the model once with the other ranks, and returns the outputs computed here."""
        tensors, own = dict(feeds), self._world.rank
        holders: dict[str, list[int]] = {}
        for rank, part in self._parts:
            for name in part["inputs"]:
                if name in holders and rank not in holders[name]:
                    if own == holders[name][0]:
                        self._world.send(_packed(tensors[name]), rank)
                    elif own == rank:
                        tensors[name] = _unpacked(self._world.receive(holders[name][0]))
                    holders[name].append(rank)
            if rank == own:
                tensors |= self._sessions[part["file"]].run(tensors)
            holders |= {name: [rank] for name in part["outputs"]}
        return {name: tensors[name] for name in self._outputs if holders[name][0] == own}


def _run_once(
    folder: Path,
    manifest: Mapping[str, Any],
    devices: Sequence[str],
    world: Communicator,
    feeds: Tensors,
) -> Tensors:
    return RankParts(world, folder, manifest, devices).run(feeds)


def _taken_by(device: str, manifest: Mapping[str, Any], inputs: Tensors) -> Tensors:
    parts = (part for part in manifest["parts"] if part["device"] == device)
    return {name: inputs[name] for part in parts for name in part["inputs"] if name in inputs}


def _packed(tensor: Any) -> Any:
    is_plain = isinstance(tensor, np.ndarray) and not tensor.dtype.hasobject
    return tensor if is_plain else np.frombuffer(pickle.dumps(tensor), _PICKLED)


def _unpacked(array: Any) -> Any:
    return pickle.loads(array.tobytes()) if array.dtype == _PICKLED else array
