"""The time and memory of every run of consecutive buckets of groups, as matrices."""

from collections.abc import Callable

import numpy as np

from shardplan.heuristics.placement.flat import FlatGraph
from shardplan.model.arrays import Floats, Ints

Penalty = Callable[[Floats], Floats]


class Segments:
    """Entry [i, j] of a matrix is about buckets i up to but not including j."""

    def __init__(self, graph: FlatGraph, bucket_of: Ints, penalty: Penalty | None) -> None:
        self.graph, self._bucket_of, self._penalty = graph, bucket_of, penalty
        self.size = int(bucket_of.max()) + 2
        starts, pins = graph.pins
        self._net_of = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        self._buckets = np.sort(self._net_of * self.size + bucket_of[pins]) % self.size
        self._previous = np.roll(self._buckets, 1)
        self._previous[starts[:-1]] = -1
        producers = bucket_of[pins[starts[:-1]]]
        firsts, lasts = self._buckets[starts[:-1]], self._buckets[starts[1:] - 1]
        self._copying = self._touching(graph.copy_times) - self._within(
            graph.copy_times, firsts, lasts
        )
        self._sends, self._volume = (
            self._touching(figures) - self._within(figures, producers, producers)
            for figures in (graph.sends, graph.volumes)
        )
        self._memory = self._sums(graph.held) + self._touching(graph.stored) + self._peaks()
        self._tables: dict[bytes, tuple[Floats, Floats]] = {}

    def loads(self, device: int, sender: int) -> Floats:
        """The device's load if all inputs come from `sender`. Infinite where it cannot be."""
        return self._table(device, sender)[0]

    def prices(self, device: int, sender: int) -> Floats:
        """The same, with the penalty applied."""
        return self._table(device, sender)[1]

    def _table(self, device: int, sender: int) -> tuple[Floats, Floats]:
        graph, times = self.graph, self.graph.times[:, device]
        latency, pace = graph.latencies[sender, device], graph.paces[sender, device]
        room, copies = graph.rooms[device], graph.copies[device]
        key = np.append(times, (latency, pace, room, copies)).tobytes()
        if key not in self._tables:
            barred = np.isinf(times)
            loads = self._sums(np.where(barred, 0, times))
            loads += copies * self._copying + latency * self._sends + pace * self._volume
            loads[(self._sums(barred * 1.0) > 0) | (self._memory > room)] = np.inf
            loads[np.tri(self.size, dtype=bool)] = np.inf
            np.fill_diagonal(loads, 0)
            self._tables[key] = loads, self._penalty(loads) if self._penalty else loads
        return self._tables[key]

    def _sums(self, by_group: Floats) -> Floats:
        before = np.bincount(self._bucket_of + 1, by_group, self.size).cumsum()
        sums: Floats = before - before[:, None]
        return sums

    def _peaks(self) -> Floats | float:
        if not self.graph.live.any():
            return 0.0
        live = np.zeros(self.size)
        np.maximum.at(live, self._bucket_of + 1, self.graph.live)
        peaks: Floats = np.maximum.accumulate(np.triu(np.tile(live, (self.size, 1)), 1), axis=1)
        return peaks

    def _touching(self, by_net: Floats) -> Floats | float:
        """The total over nets with a pin in the segment, each counted at its first such pin."""
        return self._rectangles(by_net[self._net_of], self._previous, self._buckets, self._buckets)

    def _within(self, by_net: Floats, firsts: Ints, lasts: Ints) -> Floats | float:
        return self._rectangles(by_net, np.full_like(firsts, -1), firsts, lasts)

    def _rectangles(self, values: Floats, after: Ints, upto: Ints, last: Ints) -> Floats | float:
        """Adds each value wherever after < i <= upto and last < j."""
        if not values.any():
            return 0.0
        corners = np.zeros((self.size, self.size))
        np.add.at(corners, (after + 1, last + 1), values)
        np.subtract.at(corners, (upto + 1, last + 1), values)
        return corners.cumsum(axis=0).cumsum(axis=1)
