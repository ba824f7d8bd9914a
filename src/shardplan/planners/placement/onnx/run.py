"""Runs a placed model with one rank per device, and the whole model beside it."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.formats.arrays import Arrays
from shardplan.formats.onnx.session import OrtSession
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Source
from shardplan.planners.placement.onnx.parts import write_parts
from shardplan.planners.placement.onnx.placed import open_placed
from shardplan.runtime.backend import Backend
from shardplan.runtime.backends import open_backend, own_rank
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.compare import RunOptions, RunReport, compare, nan_details
from shardplan.runtime.script import Script, make_script
from shardplan.runtime.simulator import Simulator

TOKENS = "generated_tokens"

_PICKLED = np.dtype("V1")
"""Marks the bytes of what is no plain array: a sequence, a map, an optional or text."""


class _Part(NamedTuple):
    file: Path
    rank: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    when: Mapping[str, bool]


def run_placement(
    source: Source, problem: PlacementProblem, placement: Placement, options: RunOptions
) -> RunReport:
    """Runs the exported parts, and compares their outputs with the whole model's.

    The outputs of a decoder's step N are named `stepN/NAME`, and its chosen ids `generated_tokens`.
    """
    model, cluster = open_placed(source, problem), problem.cluster
    script = make_script(model, source, options.inputs or {}, options.seed)
    names = [str(value.name) for value in model.graph.outputs]
    whole = _Part(source.path, 0, [str(value.name) for value in model.inputs], names, {})
    backend = open_backend(options.backend, cluster)
    with tempfile.TemporaryDirectory() as folder:
        manifest, _ = write_parts(source, problem, placement, Path(folder), only=own_rank(backend))
        parts = [
            _Part(
                Path(folder, p["file"]),
                cluster.index(p["device"]),
                p["inputs"],
                p["outputs"],
                p.get("when", {}),
            )
            for p in manifest["parts"]
        ]
        outputs, sent = _execute(backend, parts, script, names)
    expected = backend.once(lambda: _execute(Simulator(1), [whole], script, names)[0])
    verdict = compare(outputs, expected)
    details: dict[str, Any] = {"bytes_sent": sent.total(), **nan_details(expected)}
    if script.caches:
        details["decode_steps"] = len(script.feeds) - 1
        details["cache_bytes_sent"] = sum(sent[n] for pair in script.caches.items() for n in pair)
    if script.sampling:
        details["tokens"] = outputs[TOKENS].tolist()
    return RunReport(*verdict, dict(backend.usage.collectives), outputs, details)


def _execute(
    backend: Backend, parts: list[_Part], script: Script, names: list[str]
) -> tuple[dict[str, Any], Counter[str]]:
    """The outputs from all ranks, and the bytes sent by tensor name."""
    results = backend.run(partial(_follow, parts=parts, script=script, names=names))
    outputs = {name: array for of_rank, _ in results for name, array in of_rank.items()}
    return outputs, sum((sent for _, sent in results), Counter())


def _follow(
    world: Communicator, parts: list[_Part], script: Script, names: list[str]
) -> tuple[dict[str, Any], Counter[str]]:
    """One rank's share of the script. Returns the outputs that it made, and what it sent."""
    rank, chosen = _Rank(world, parts), []
    outputs: dict[str, Any] = {}
    for step, feeds in enumerate(script.feeds):
        rank.run(feeds)
        wanted = [name for name in names if not step or name not in script.caches.values()]
        prefix = f"step{step}/" if step else ""
        outputs |= {prefix + name: rank.tensors[name] for name in wanted if rank.made(name)}
        carried = script.carried(step)
        if script.sampling:
            tokens, logits = script.sampling
            carried[tokens] = logits
            if rank.made(logits):
                chosen.append(_likeliest(rank.tensors[logits]).astype(feeds[tokens].dtype))
                rank.tensors[logits] = chosen[-1]
        rank.carry_over(carried)
    return outputs | ({TOKENS: np.hstack(chosen)} if chosen else {}), rank.sent


def _likeliest(logits: NDArray[Any]) -> NDArray[Any]:
    """The next token of each sequence, as a column."""
    by_position = logits.reshape(len(logits), -1, logits.shape[-1])
    return np.asarray(by_position[:, -1:].argmax(axis=-1))


class _Rank:
    """One device's sessions and tensors. Every rank tracks who holds what, so all agree."""

    def __init__(self, world: Communicator, parts: list[_Part]) -> None:
        self.tensors: dict[str, Any] = {}
        self.sent: Counter[str] = Counter()
        self._world, self._parts = world, parts
        self._sessions = {p.file: OrtSession(p.file) for p in parts if p.rank == world.rank}
        self._holders: dict[str, list[int]] = {}

    def run(self, feeds: Arrays) -> None:
        """Every rank is given the feeds. What was carried over takes their place."""
        self.tensors |= {name: array for name, array in feeds.items() if name not in self._holders}
        for part in self._parts:
            if any(feeds[name].item() != wanted for name, wanted in part.when.items()):
                continue
            for name in part.inputs:
                self._deliver(name, part)
            if part.rank == self._world.rank:
                self.tensors |= self._sessions[part.file].run(self.tensors)
            self._holders |= {name: [part.rank] for name in part.outputs}

    def made(self, name: str) -> bool:
        return self._holders[name][0] == self._world.rank

    def carry_over(self, sources: dict[str, str]) -> None:
        """Keeps only these outputs, where they were made, as the next run's inputs."""
        sources = {new: old for new, old in sources.items() if old in self._holders}
        self.tensors = {new: self.tensors[old] for new, old in sources.items() if self.made(old)}
        self._holders = {new: self._holders[old][:1] for new, old in sources.items()}

    def _deliver(self, name: str, part: _Part) -> None:
        world, holders = self._world, self._holders.get(name)
        if holders is None or part.rank in holders:
            return
        holders.append(part.rank)
        if world.rank == holders[0]:
            array = _packed(self.tensors[name])
            world.send(array, part.rank)
            self.sent[name] += array.nbytes
        elif world.rank == part.rank:
            self.tensors[name] = _unpacked(world.receive(holders[0]))


def _packed(tensor: Any) -> Any:
    is_plain = isinstance(tensor, np.ndarray) and not tensor.dtype.hasobject
    return tensor if is_plain else np.frombuffer(pickle.dumps(tensor), _PICKLED)


def _unpacked(array: Any) -> Any:
    return pickle.loads(array.tobytes()) if array.dtype == _PICKLED else array
