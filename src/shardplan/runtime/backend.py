"""What the simulator and the MPI backend have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from shardplan.model.communication.collectives import MAX_RANKS
from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError
from shardplan.model.hardware.cluster import Cluster, uniform_cluster
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.reductions import Array
from shardplan.runtime.transport import Transport
from shardplan.runtime.usage import Meter, Usage

T = TypeVar("T")

Task = Callable[[Communicator], T]


class Backend(ABC):
    """Runs a program with one rank for each device.

    Attributes
    ----------
    usage
        The counts of the latest job.
    """

    def __init__(self, devices: int | Cluster) -> None:
        """`devices` is a cluster, or a number of devices with uniform links."""
        self.size = len(devices) if isinstance(devices, Cluster) else devices
        if not 0 < self.size <= MAX_RANKS:
            raise InputError(f"a job has 1 to {MAX_RANKS:,} ranks, not {self.size:,}")
        cluster = devices if isinstance(devices, Cluster) else uniform_cluster(devices)
        self.costs = CostModel(cluster)
        self.usage = Usage()

    def run(self, program: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        """Calls `program(communicator, ...)` on every rank, and returns what each returns.

        As with `map`, each further argument has one item per rank. If any rank fails, the job
        ends with a `ShardplanError` that names it.
        """
        for items in arguments:
            if len(items) != self.size:
                raise InputError(f"{self.size} ranks need one item each, not {len(items)} in all")
        ranks = range(self.size)
        tasks = [partial(_call, program, [items[r] for items in arguments]) for r in ranks]
        results, self.usage = self._execute(tasks)
        return results

    def all_reduce(
        self,
        arrays: Sequence[ArrayLike],
        op: str = "sum",
        bias: Sequence[ArrayLike] | None = None,
        *,
        scalars: Sequence[float] | None = None,
        algorithm: str | None = None,
    ) -> list[Array]:
        """`Communicator.all_reduce` as a job of its own, with one array and bias per rank."""

        def program(world: Communicator, array: Array, bias: Any, scalar: Any) -> Array:
            return world.all_reduce(array, op, bias, scalar=scalar, algorithm=algorithm)

        absent = [None] * self.size
        biases = absent if bias is None else [np.asarray(of_rank) for of_rank in bias]
        inputs = [np.asarray(array) for array in arrays]
        return self.run(program, inputs, biases, absent if scalars is None else scalars)

    def once(self, function: Callable[[], T]) -> T:
        """The result of `function`. Where all ranks run the calling script, only one calls it."""
        return function()

    @abstractmethod
    def _execute(self, tasks: Sequence[Task[T]]) -> tuple[list[T], Usage]:
        """Runs one task on each rank."""


def world(rank: int, costs: CostModel, transport: Transport, meter: Meter) -> Communicator:
    """The communicator of all ranks."""
    group = tuple(range(len(costs.cluster)))
    return Communicator(rank, group, (group,), costs, transport, meter)


def _call(program: Callable[..., T], arguments: Sequence[Any], communicator: Communicator) -> T:
    return program(communicator, *arguments)
