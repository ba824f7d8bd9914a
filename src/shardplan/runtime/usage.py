"""What a job used: bytes per link, memory per rank, and collectives."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shardplan.runtime.reductions import Array


@dataclass
class Usage:
    """The counts of a job, or of one rank.

    Attributes
    ----------
    collectives
        How often each ran. Groups that run one side by side count once.
    link_bytes
        Bytes by sending and receiving rank.
    peak_memory
        By rank, the most bytes that its arrays held at once. See `Communicator.hold`.
    predicted_seconds
        When the last rank ends, by the cost model. Only the simulator predicts it.
    """

    collectives: Counter[str] = field(default_factory=Counter)
    link_bytes: Counter[tuple[int, int]] = field(default_factory=Counter)
    peak_memory: list[int] = field(default_factory=list)
    predicted_seconds: float | None = None

    @classmethod
    def of_job(cls, ranks: Sequence["Usage"]) -> "Usage":
        total = cls()
        for usage in ranks:
            total.collectives.update(usage.collectives)
            total.link_bytes.update(+usage.link_bytes)
            total.peak_memory += usage.peak_memory
        return total


class Meter:
    """Takes one rank's counts."""

    def __init__(self) -> None:
        self.usage = Usage(peak_memory=[0])
        self._held: dict[int, int] = {}

    def hold(self, array: Array) -> None:
        """Counts an allocation until it is freed, at the size of its largest view seen here."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in self._held:
            weakref.finalize(owner, self._held.pop, id(owner), None)
        self._held[id(owner)] = max(array.nbytes, self._held.get(id(owner), 0))
        self.usage.peak_memory[0] = max(self.usage.peak_memory[0], sum(self._held.values()))
