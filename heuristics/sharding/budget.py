"""What a network's values take from the memory limit."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.heuristics.sharding.cost_network import CostNetwork
from shardplan.model.arrays import Floats, Ints, Mask
from shardplan.model.sharding.ragged import least, offsets, totals

_STRETCHES = 8


class Budget:
    """Counts only the usage above each node's least, against the room that those leave.

    Attributes
    ----------
    room
        At each moment, the limit less the least usages. It is huge where there is no limit.
    extras
        For each of the network's member entries, its usage above its node's least.
    """

    def __init__(self, network: CostNetwork) -> None:
        problem, members = network.problem, network.members
        self.network, self.timeline = network, problem.timeline
        self._rows = offsets(members.lengths)
        usages = problem.usages[members.entries]
        floors = least(self._rows, usages)
        limit = np.iinfo(np.int64).max if problem.limit is None else problem.limit
        self.room: Ints = limit - self.timeline.profile(floors)
        self.extras: Ints = usages - np.repeat(floors, members.lengths)

    def excess(self, labels: Ints) -> Ints:
        """How far each moment is above the limit."""
        return self.timeline.profile(self.extras[self.network.members.places(labels)]) - self.room

    def charges(self, prices: Floats) -> Floats:
        """What each value pays when a unit of memory has a price at each moment."""
        elapsed = np.concatenate(([0], prices.cumsum()))
        return self._by_value(elapsed[self.timeline.stop] - elapsed[self.timeline.first])

    def charge_error(self, prices: Floats) -> float:
        """The most by which rounding in the running sum of prices can alter a plan's charges."""
        per_unit = np.count_nonzero(prices) * np.finfo(float).eps * prices.sum()
        return float(per_unit * self.extras.sum(dtype=float))

    def row(self, moment: int) -> tuple[Ints, int]:
        """What each value uses at a moment above its variable's least, and the room for that."""
        usages = self._by_value((self.timeline.first <= moment) & (moment < self.timeline.stop))
        floors = least(self.network.starts, usages)
        return usages - floors[self.network.variables], int(self.room[moment] - floors.sum())

    @cached_property
    def contested(self) -> Mask:
        """The moments at which the limit can be passed."""
        return self.timeline.profile(-least(self._rows, -self.extras)) > self.room

    def bottlenecks(self) -> list[int]:
        """A few moments, spread over time, that have little room."""
        return _peaks(-self.room, self.contested)

    def overflows(self, excess: Ints) -> list[int]:
        """A few moments, spread over time, that are far above the limit."""
        return _peaks(excess, excess > 0)

    def oversized(self) -> Mask:
        """Values that do not fit even when all other variables use their least."""
        network = self.network
        tightest = _range_minima(self.room, self.timeline.first, self.timeline.stop)
        too_large = self.extras > np.repeat(tightest, network.members.lengths)
        found = totals(network.member_values, too_large, len(network.costs))
        for moment in self.bottlenecks():
            usages, room = self.row(moment)
            found |= usages > room
        return found

    def _by_value(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Each value's sum over its nodes, given a weight per node."""
        amounts = self.extras * np.repeat(weights, self.network.members.lengths)
        return totals(self.network.member_values, amounts, len(self.network.costs))


def _peaks(heights: Ints, eligible: Mask) -> list[int]:
    stretches = np.array_split(np.flatnonzero(eligible), _STRETCHES)
    return [int(moments[heights[moments].argmax()]) for moments in stretches if len(moments)]


def _range_minima(figures: Ints, first: Ints, stop: Ints) -> Ints:
    """The least of each `figures[first:stop]`, or the largest integer where that is empty."""
    minima = np.full(len(first), np.iinfo(np.int64).max)
    width = 1
    while (long := stop - first >= width).any():
        minima[long] = np.minimum(figures[first[long]], figures[stop[long] - width])
        figures, width = np.minimum(figures[:-width], figures[width:]), 2 * width
    return minima
