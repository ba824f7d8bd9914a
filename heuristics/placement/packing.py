"""Memory accounting for a placement that grows one group of nodes at a time."""

from dataclasses import dataclass, field

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.placement.memory import lifetime
from shardplan.model.placement.problem import Memory, PlacementProblem


@dataclass
class _Usage:
    """One device under one workload. The views give plain integers, without a copy per device."""

    sizes: memoryview
    held: memoryview
    scratch: memoryview
    live: Ints
    resident: int = 0
    peak: int = 0


@dataclass
class DeviceMemory:
    """What one device holds so far. It agrees with the evaluator to the byte."""

    problem: PlacementProblem
    capacity: int | None
    _kept_until: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        steps = self.problem.num_nodes
        self._usages = [
            _Usage(w.sizes.data, w.held.data, w.scratch.data, np.zeros(steps, np.int64))
            for w in (self.problem.workloads if self.capacity is not None else ())
        ]

    def try_add(self, nodes: list[int]) -> bool:
        """Adds the nodes if they fit, and says whether they did."""
        if self.capacity is None:
            return True
        weights, spans, kept_until = self._additions(nodes)
        counts_scratch = self.problem.memory is Memory.LIVE
        updates = []
        for usage in self._usages:
            resident = usage.resident + sum(usage.held[node] for node in nodes)
            resident += sum(usage.sizes[tensor] for tensor in weights)
            blocks = [(start, stop, usage.sizes[tensor]) for tensor, start, stop in spans]
            blocks += [(v, v + 1, usage.scratch[v]) for v in nodes if counts_scratch]
            first = min((start for start, _, _ in blocks), default=0)
            window = usage.live[first : max((stop for _, stop, _ in blocks), default=0)].copy()
            for start, stop, size in blocks:
                if size:
                    window[start - first : stop - first] += size
            peak = max(usage.peak, int(window.max(initial=0)))
            if resident + peak > self.capacity:
                return False
            updates.append((usage, resident, peak, first, window))
        for usage, resident, peak, first, window in updates:
            usage.resident, usage.peak = resident, peak
            usage.live[first : first + len(window)] = window
        self._kept_until |= kept_until
        return True

    def _additions(
        self, nodes: list[int]
    ) -> tuple[list[int], list[tuple[int, int, int]], dict[int, int]]:
        """The new weights, the new (tensor, start, stop) spans, and each tensor's new end."""
        problem = self.problem
        weights, spans = [], []
        kept_until: dict[int, int] = {}
        for node in nodes:
            for index in problem.reads[node] + problem.writes[node]:
                tensor = problem.tensors[index]
                kept = kept_until.get(index, self._kept_until.get(index))
                if tensor.resident and kept is None:
                    weights.append(index)
                    kept_until[index] = problem.num_nodes
                elif not tensor.resident and problem.memory is Memory.LIVE:
                    start, stop = lifetime(problem, tensor, node)
                    if stop > (kept or 0):
                        spans.append((index, kept or start, stop))
                        kept_until[index] = stop
        return weights, spans, kept_until
