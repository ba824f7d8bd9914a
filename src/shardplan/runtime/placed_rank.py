"""A rank that runs whole parts in turn, and sends tensors to the ranks that read them."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardplan.runtime.communicator import Communicator
from shardplan.runtime.deployment import Request, Tile
from shardplan.runtime.part_loading import LoadedParts, Loading

_PICKLED = np.dtype("V1")
"""Marks the bytes of what is no plain array: a sequence, a map, an optional or text."""


class Part(NamedTuple):
    """An entry of the manifest."""

    file: Path
    rank: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    when: Mapping[str, bool]


class PlacedRank:
    """Every rank follows the whole list of parts and tracks who holds what, so all agree."""

    def __init__(self, parts: Sequence[Part], rank: int, loading: Loading) -> None:
        self.parts = LoadedParts([part.file for part in parts if part.rank == rank], loading)
        self.cache_bytes_sent = 0
        self._order = parts
        self._tensors: dict[str, Any] = {}
        self._holders: dict[str, list[int]] = {}

    def run(self, world: Communicator, request: Request) -> dict[str, Tile]:
        """The wanted outputs that this rank made."""
        feeds, keep = request.feeds, request.keep
        self._tensors |= feeds
        self._holders = {name: held for name, held in self._holders.items() if name not in feeds}
        active = [
            part
            for part in self._order
            if all(feeds[name].item() == wanted for name, wanted in part.when.items())
        ]
        last_use = {name: part for part in active for name in (*part.outputs, *part.inputs)}
        lasting = {*request.fetch, *keep.values()}
        for part in active:
            for name in part.inputs:
                sent = self._deliver(world, name, part.rank)
                self.cache_bytes_sent += sent if name in keep or name in keep.values() else 0
            if part.rank == world.rank:
                self._tensors |= self.parts.sessions[part.file].run(self._tensors)
            self._holders |= {name: [part.rank] for name in part.outputs}
            for name in (*part.inputs, *part.outputs):
                if last_use[name] is part and name not in lasting:
                    self._tensors.pop(name, None)
        made = {name for name, holders in self._holders.items() if holders[0] == world.rank}
        outputs = {name: Tile(self._tensors[name]) for name in request.fetch if name in made}
        self._tensors = {
            new: self._tensors[old]
            for new, old in keep.items()
            if old in made or old not in self._holders
        }
        self._holders = {
            n: self._holders[old][:1] for n, old in keep.items() if old in self._holders
        }
        return outputs

    def _deliver(self, world: Communicator, name: str, target: int) -> int:
        """Returns the bytes that this rank sent. Every rank has the feeds already."""
        holders = self._holders.get(name)
        if holders is None or target in holders:
            return 0
        holders.append(target)
        if world.rank == holders[0]:
            array = _packed(self._tensors[name])
            world.send(array, target)
            return int(array.nbytes)
        if world.rank == target:
            self._tensors[name] = _unpacked(world.receive(holders[0]))
        return 0


def _packed(tensor: Any) -> Any:
    is_plain = isinstance(tensor, np.ndarray) and not tensor.dtype.hasobject
    return tensor if is_plain else np.frombuffer(pickle.dumps(tensor), _PICKLED)


def _unpacked(array: Any) -> Any:
    return pickle.loads(array.tobytes()) if array.dtype == _PICKLED else array
