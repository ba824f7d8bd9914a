"""Live memory over time."""

from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Ints


class Timeline(NamedTuple):
    """The moments at which memory can peak: after something starts, and before anything stops.

    Attributes
    ----------
    times
        The time of each moment, on the clock of the intervals.
    first, stop
        Interval `i` is live at the moments `first[i]:stop[i]`.
    """

    times: Ints
    first: Ints
    stop: Ints

    @classmethod
    def of(cls, intervals: Ints) -> "Timeline":
        real = intervals[:, 0] < intervals[:, 1]
        starts, stops = np.unique(intervals[real, 0]), np.unique(intervals[real, 1])
        times = starts[np.unique(np.searchsorted(starts, stops) - 1)]
        first, stop = np.searchsorted(times, intervals.T) * real
        return cls(times, first, stop)

    def profile(self, usages: Ints) -> Ints:
        """The total at each moment, given a usage per interval."""
        changes = np.zeros(len(self.times) + 1, np.int64)
        np.add.at(changes, self.first, usages)
        np.subtract.at(changes, self.stop, usages)
        return changes.cumsum()[:-1]
