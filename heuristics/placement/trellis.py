"""The serial placements of a narrow graph, as the paths through a trellis (Viterbi, 1967).

A trellis is a graph in layers. Here each layer decides one node, from the last to the first, and
has one arc for each state and device. A *state* says which devices still need each tensor that
crosses the cut between the decided nodes and the rest. That is all that the earlier nodes' time and
memory depend on: a producer sends its tensor once to each device that needs it. So placements that
reach the same state merge, and a model with few tensors across any cut has few states.

A state is one integer, with a field of one bit per device for each such tensor, and for each group
of colocated nodes that is partly placed. Memory is followed on one *watched* device only.
"""

from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Floats, Ints
from shardplan.model.placement.bounds import candidates
from shardplan.model.placement.problem import Memory, PlacementProblem

_STATE_BITS = 62
_MAX_ARCS_PER_STEP, _MAX_ARCS = 2**15, 2**21


class TooWideError(Exception):
    """So many tensors cross some cut that the states cannot be listed."""


class TrellisStep(NamedTuple):
    """One node's arcs, as states by devices. The bytes are those of the watched device.

    Attributes
    ----------
    cost
        Infinite where there is no arc.
    resident, live
        The bytes that the arc adds for good, and those in use only while the node runs.
    """

    cost: Floats
    resident: Ints
    live: Ints
    successor: Ints


def build_trellis(problem: PlacementProblem, watched: int) -> list[TrellisStep]:
    """The steps from the last node to the first. All workloads must have equal resident bytes."""
    builder, steps, num_arcs = _Builder(problem, watched), [], 0
    for node in reversed(range(problem.num_nodes)):
        steps.append(builder.step(node))
        num_arcs += steps[-1].cost.size
        if num_arcs > _MAX_ARCS:
            raise TooWideError
    return steps


class _Fields:
    """Lends out the parts of a state's integer, each of which holds a set of devices."""

    def __init__(self, num_devices: int) -> None:
        self.shifts: dict[tuple[str, int], int] = {}
        self._free = list(range(0, _STATE_BITS - num_devices + 1, num_devices))
        self._mask = 2**num_devices - 1

    def add(self, states: Ints, key: tuple[str, int], devices: Ints | int) -> Ints:
        if key not in self.shifts:
            if not self._free:
                raise TooWideError
            self.shifts[key] = self._free.pop()
        return states | (1 << (self.shifts[key] + devices))

    def has(self, states: Ints, key: tuple[str, int], devices: Ints | int) -> Ints:
        if key not in self.shifts:
            return np.zeros_like(states)
        return (states >> (self.shifts[key] + devices)) & 1

    def drop(self, states: Ints, key: tuple[str, int]) -> Ints:
        if key not in self.shifts:
            return states
        self._free.append(self.shifts.pop(key))
        cleared: Ints = states & ~(self._mask << self._free[-1])
        return cleared


class _Builder:
    def __init__(self, problem: PlacementProblem, watched: int) -> None:
        self._problem, self._watched = problem, watched
        self._devices = np.arange(problem.num_devices)
        self._times = np.where(candidates(problem), problem.weighted_times, np.inf)
        self._sizes = np.array([work.sizes for work in problem.workloads]).T
        self._messages = np.array([work.messages for work in problem.workloads]).T
        self._scratch = np.array([work.scratch for work in problem.workloads]).T
        self._weights = np.array([work.weight for work in problem.workloads])
        self._latencies = problem.cluster.topology.latencies
        self._bandwidths = problem.cluster.topology.bandwidths
        self._fields = _Fields(problem.num_devices)
        self._states = np.zeros(1, dtype=np.int64)
        self._outputs = {
            index: ("group", problem.group_of[tensor.producer])
            for index, tensor in enumerate(problem.tensors)
            if tensor.is_output and tensor.producer is not None and problem.memory is Memory.LIVE
        }
        for group in set(self._outputs.values()):  # Later nodes must know where outputs wait.
            self._states = self._fields.add(self._branches(), group, self._devices).ravel()

    def step(self, node: int) -> TrellisStep:
        """The arcs that decide `node`, from the states that the later nodes have left."""
        problem, fields = self._problem, self._fields
        states, group = self._branches(), ("group", problem.group_of[node])
        cost = self._times[node] + self._transfer_times(states, node)
        if group in fields.shifts:  # A later node of its group has chosen the device.
            cost[fields.has(states, group, self._devices) == 0] = np.inf
        resident = self._new_resident(states, node)
        states = fields.add(states, group, self._devices)
        for tensor in problem.reads[node]:
            states = fields.add(states, ("tensor", tensor), self._devices)
        live = self._live(states, node)
        for key in self._settled(node):
            states = fields.drop(states, key)
        successor, is_arc = np.zeros_like(states), np.isfinite(cost)
        self._states, successor[is_arc] = np.unique(states[is_arc], return_inverse=True)
        return TrellisStep(cost, resident, live, successor)

    def _branches(self) -> Ints:
        """Each state once per device."""
        if self._states.size * self._devices.size > _MAX_ARCS_PER_STEP:
            raise TooWideError
        return np.repeat(self._states[:, None], self._devices.size, axis=1)

    def _transfer_times(self, states: Ints, node: int) -> Floats:
        """For fetching the graph inputs that are new to the device, and sending on the results."""
        problem, has = self._problem, self._fields.has
        times = np.zeros(states.shape)
        for index in problem.reads[node]:
            tensor = problem.tensors[index]
            if tensor.producer is None and not tensor.resident and problem.io_device is not None:
                is_new = 1 - has(states, ("tensor", index), self._devices)
                times += is_new * self._link_times(index)[problem.io_device]
        for index in problem.writes[node]:
            for target, link_times in enumerate(self._link_times(index).T):
                returns = problem.tensors[index].is_output and target == problem.io_device
                times += (has(states, ("tensor", index), target) | returns) * link_times
        return times

    def _link_times(self, tensor: int) -> Floats:
        """Sources by targets, over all workloads."""
        weighted_size = self._sizes[tensor] @ self._weights
        messages = self._messages[tensor] @ self._weights
        times: Floats = messages * self._latencies + weighted_size / self._bandwidths
        return times

    def _new_resident(self, states: Ints, node: int) -> Ints:
        problem = self._problem
        added = np.full(states.shape, problem.workloads[0].held[node])
        for index in problem.reads[node]:
            if problem.tensors[index].resident:
                is_new = 1 - self._fields.has(states, ("tensor", index), self._watched)
                added += is_new * self._sizes[index, 0]
        return np.where(self._devices == self._watched, added, 0)

    def _live(self, states: Ints, node: int) -> Ints:
        """The activations and scratch on the watched device, under the worst workload."""
        problem, has, watched = self._problem, self._fields.has, self._watched
        if problem.memory is not Memory.LIVE:
            return np.zeros_like(states)
        runs_here = np.broadcast_to(self._devices == watched, states.shape)
        present = {
            index: has(states, (kind, index), watched)
            for kind, index in self._fields.shifts
            if kind == "tensor" and not problem.tensors[index].resident
        }
        for index, group in self._outputs.items():
            if (problem.tensors[index].producer or 0) <= node:
                present[index] = has(states, group, watched) | present.get(index, 0)
        for index in problem.writes[node]:
            present[index] = present.get(index, 0) | runs_here
        live = runs_here[..., None] * self._scratch[node]
        for index, is_here in present.items():
            live += is_here[..., None] * self._sizes[index]
        peaks: Ints = live.max(axis=-1)
        return peaks

    def _settled(self, node: int) -> list[tuple[str, int]]:
        """The fields that no earlier node depends on. Graph inputs are live from the start."""
        problem, group = self._problem, self._problem.group_of[node]
        tensors = problem.writes[node] + [
            index
            for index in problem.reads[node]
            if problem.tensors[index].resident and problem.tensors[index].readers[0] == node
        ]
        is_first = problem.groups[group][0] == node
        return [("tensor", index) for index in tensors] + [("group", group)] * is_first
