"""Loads a deployment on its ranks, and passes requests to them. `Session` and `run` share it."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from shardplan.model.hardware.cluster import Cluster
from shardplan.runtime.backends import open_backend, own_rank
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.deployment import Deploy, Deployment, Rank, Request, Tile, joined
from shardplan.runtime.mpi import Mpi
from shardplan.runtime.part_loading import Loading
from shardplan.runtime.ranks import open_ranks


class RankStatus(NamedTuple):
    """What a rank reports about itself."""

    peak_memory: int | None
    cache_bytes_sent: int
    providers: frozenset[str]


class Server:
    """Holds the parts in a temporary folder, and the ranks that have loaded them.

    `loading_of` says how a rank opens the parts of a deployment.
    """

    def __init__(
        self,
        deploy: Deploy,
        devices: Cluster | int,
        backend: str,
        loading_of: Callable[[Deployment, int], Loading] = lambda *_: Loading(),
    ) -> None:
        self.backend = open_backend(backend, devices)
        self._folder = tempfile.TemporaryDirectory(prefix="shardplan-", ignore_cleanup_errors=True)
        try:
            self.deployment = deploy(Path(self._folder.name), own_rank(self.backend))
        except BaseException:
            self._folder.cleanup()
            raise
        is_alone = isinstance(self.backend, Mpi)
        loaders = [
            partial(load, replace(loading_of(self.deployment, rank), is_alone=is_alone))
            for rank, load in enumerate(self.deployment.loaders)
        ]
        self.ranks = open_ranks(self.backend, loaders)

    def run(self, request: Request) -> dict[str, Any]:
        """The outputs that the request fetches."""
        return {name: joined(tiles) for name, tiles in self.tiles(request).items()}

    def tiles(self, request: Request) -> dict[str, Sequence[Tile]]:
        """For each output that the request fetches, the tiles of all ranks that hold one."""
        answers = self.ranks.call(partial(_answer, request))
        return {name: [made[name] for made in answers if name in made] for name in request.fetch}

    def statuses(self) -> list[RankStatus]:
        """One for each rank. Ranks that have not loaded their parts do so now."""
        return self.ranks.call(_status)

    def close(self) -> None:
        self.ranks.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _answer(request: Request, rank: Rank, world: Communicator) -> dict[str, Tile]:
    tiles = rank.run(world, request)
    return {name: _last(tile) for name, tile in tiles.items()} if request.last_position else tiles


def _last(logits: Tile) -> Tile:
    return logits._replace(content=logits.content[:, -1:]) if logits.content.ndim > 2 else logits


def _status(rank: Rank, world: Communicator) -> RankStatus:
    providers = (session.native.get_providers()[0] for session in rank.parts.sessions.values())
    return RankStatus(rank.parts.peak_memory(), rank.cache_bytes_sent, frozenset(providers))
