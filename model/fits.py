"""A collective's measured time as a function of its size."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from shardplan.model.collectives import Collective
from shardplan.model.errors import InputError

_RELAYED = (
    Collective.ALL_REDUCE,
    Collective.ALL_GATHER,
    Collective.REDUCE_SCATTER,
    Collective.REDUCE,
    Collective.BROADCAST,
)


@dataclass(frozen=True)
class Fit:
    """One latency and one bandwidth for each range of sizes, as a line through `points`.

    Attributes
    ----------
    ranks, hosts
        How many ranks were measured, and on how many hosts.
    points
        Bytes and seconds, by rising size. The time never falls.
    """

    collective: Collective
    ranks: int
    hosts: int
    points: tuple[tuple[int, float], ...]

    def __post_init__(self) -> None:
        if self.ranks < 2 or self.hosts < 1 or self.ranks % self.hosts:
            raise InputError(
                "a fit needs two or more ranks, spread evenly over its hosts, "
                f"not {self.ranks} on {self.hosts}"
            )
        if len(self.points) < 2 or min(self.points[0]) <= 0:
            raise InputError("a fit needs two or more points, with sizes and times above zero")
        if any(a[0] >= b[0] or a[1] > b[1] for a, b in pairwise(self.points)):
            raise InputError("a fit's sizes must rise, and its times must not fall")

    def time(self, size: float) -> float:
        """Seconds for `size` bytes. Below the first point, it is that point's time."""
        size = max(size, self.points[0][0])
        after = min(bisect_right(self.points, (size,)), len(self.points) - 1) or 1
        (low, early), (high, late) = self.points[after - 1 : after + 1]
        return early + (late - early) * (size - low) / (high - low)

    def speaks_for(self, collective: Collective, num_hosts: int) -> bool:
        """Collectives that relay data share their kernels, so one tells of the others."""
        is_related = collective is self.collective or {collective, self.collective} <= {*_RELAYED}
        return is_related and (num_hosts > 1) == (self.hosts > 1)
