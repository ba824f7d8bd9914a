"""Runs a sharded model one operator at a time, which counts its memory exactly as plans do."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from shardplan.formats.arrays import Arrays
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.protobuf import serialised
from shardplan.formats.onnx.session import OrtSession, kernel_session
from shardplan.formats.onnx.shapes.inference import Shapes
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import index
from shardplan.model.model_sharding.evaluate import bytes_sent, forecast
from shardplan.model.model_sharding.problem import ModelShardingPlan, ModelShardingProblem
from shardplan.model.model_sharding.program import (
    Communication,
    Compute,
    Cut,
    Free,
    Instruction,
    Program,
    Rearrange,
)
from shardplan.model.operators.graph import RANDOM_OPERATORS
from shardplan.planners.model_sharding.deploy import run_exchange
from shardplan.planners.model_sharding.fragments import Fragments
from shardplan.planners.model_sharding.weights import Weights
from shardplan.runtime.backends import open_backend, own_rank
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.compare import RunOptions, RunReport, compare, nan_details
from shardplan.runtime.inputs import make_inputs, switch_input


class _Kernel(NamedTuple):
    """One operator as a serialised model. A random one needs a session of its own, to draw anew."""

    model: bytes
    is_random: bool


class _Job(NamedTuple):
    """All that one rank is given. It takes `tiles` over, and frees them as the plan says."""

    instructions: list[_Kernel | Cut | Rearrange | Communication | Free]
    tiles: dict[str, Any]
    outputs: list[str]


def run_sharded(
    model: OnnxModel,
    dims: Mapping[str, int],
    problem: ModelShardingProblem,
    plan: ModelShardingPlan,
    options: RunOptions,
) -> RunReport:
    """Runs each rank's program, and compares the joined outputs with the whole model's."""
    backend = open_backend(options.backend, problem.cluster)
    weights, fragments = Weights(model, problem.flow), Fragments(Shapes(model, dims))
    inputs = _inputs(model, dims, options)
    programs = [Program(problem, plan, rank) for rank in plan.mesh.devices]
    jobs = [
        _job(program, inputs, weights, fragments) if own_rank(backend) in (None, rank) else None
        for rank, program in enumerate(programs)
    ]
    expected = backend.once(lambda: _reference(model.path).run(inputs))
    results = backend.run(_work, jobs)
    # Replicas are compared too: each rank's tiles take their turn on top of the others'.
    joined = [_joined(programs, results, on_top) for on_top in plan.mesh.devices]
    verdicts = [compare(outputs, expected) for outputs in joined]
    predicted, usage = forecast(problem, plan), backend.usage
    details = {
        "bytes_sent": usage.link_bytes.total(),
        "planned_bytes_sent": bytes_sent(problem, plan),
        "peak_memory": max(usage.peak_memory),
        "planned_peak_memory": int(predicted.memory.max()),
        **nan_details(expected),
    }
    matches = all(agrees for agrees, _ in verdicts)
    error = max(largest for _, largest in verdicts)
    return RunReport(matches, error, dict(usage.collectives), joined[0], details)


def _inputs(model: OnnxModel, dims: Mapping[str, int], options: RunOptions) -> Arrays:
    given = dict(options.inputs or {})
    for name, taken in model.when.items():
        given = switch_input(model, taken) | given
        if np.any(np.asarray(given[name]) != taken):
            raise InputError(f"the plan was made for {name} = {taken}")
    return make_inputs(model, dims, given, options.seed)


def _job(program: Program, inputs: Arrays, weights: Weights, fragments: Fragments) -> _Job:
    stored = [share for share in program.stored if share.whole in weights]
    tiles = {share.tile.name: weights.tile(share) for share in stored}
    for share in program.inputs:
        if not share.whole.divisible:
            tiles[share.tile.name] = inputs[share.whole.name]
            continue
        if (array := inputs[share.whole.name]).shape != share.whole.shape:
            raise InputError(
                f"input {share.whole.name!r} has the shape {list(array.shape)}, "
                f"but the plan was made for {list(share.whole.shape)}"
            )
        tiles[share.tile.name] = np.array(array[index(share.box)])
    # ONNX Runtime takes no packed array as an input, so those go inside their operators' models.
    packed = {
        share.tile.name: tiles.pop(share.tile.name) for share in stored if share.tile.bits < 8
    }
    absent = {share.tile.name for share in program.stored} - tiles.keys()

    def compiled(instruction: Instruction) -> _Kernel | Cut | Rearrange | Communication | Free:
        if not isinstance(instruction, Compute):
            return instruction
        operator, values, constants = instruction
        inside = absent | {constant.name for constant in constants}
        kernel = fragments.build(
            [instruction],
            [values[name] for name in operator.reads if name not in inside],
            [values[name] for name in operator.writes],
            {name: packed[name] for name in operator.reads if name in packed},
        )
        return _Kernel(serialised(kernel), not RANDOM_OPERATORS.isdisjoint(operator.op_types))

    outputs = [share.tile.name for share in program.outputs]
    return _Job(list(map(compiled, program.instructions)), tiles, outputs)


def _work(world: Communicator, job: _Job) -> list[Any]:
    tiles = job.tiles
    tiles |= _held(world, tiles)
    for instruction in job.instructions:
        match instruction:
            case _Kernel(model, is_random):
                session = kernel_session(model) if is_random else _shared_session(model)
                tiles |= _held(world, session.run(tiles))
            case Cut(source, result) | Rearrange(source, result):
                tiles[result.name] = instruction.apply(tiles[source.name])
            case Communication():
                shape = instruction.whole.shape
                tiles[instruction.result.name] = run_exchange(world, instruction, tiles, shape)
            case Free(names):
                for name in names:
                    del tiles[name]
    return [tiles[name] for name in job.outputs]


def _held(world: Communicator, tensors: dict[str, Any]) -> dict[str, Any]:
    """Counts the arrays towards the rank's memory. A sequence is a list of them."""
    for tensor in tensors.values():
        for array in tensor if isinstance(tensor, list) else [tensor]:
            if isinstance(array, np.ndarray):
                world.hold(array)
    return tensors


def _reference(model: Path) -> OrtSession:
    """Ranks feed their weights as inputs, and some quantised kernels round otherwise if packed."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")
    return OrtSession(model, options)


_shared_session = lru_cache(maxsize=64)(kernel_session)
"""Simulated ranks mostly run the same operator, so they share its session."""


def _joined(programs: Sequence[Program], results: Sequence[list[Any]], on_top: int) -> Arrays:
    outputs: dict[str, Any] = {}
    for rank in sorted(range(len(programs)), key=lambda rank: rank == on_top):
        for share, tile in zip(programs[rank].outputs, results[rank], strict=True):
            name = share.whole.name
            if share.tile == share.whole:
                outputs[name] = tile
            else:
                whole = outputs.setdefault(name, np.empty(share.whole.shape, tile.dtype))
                whole[index(share.box)] = tile
    return outputs
