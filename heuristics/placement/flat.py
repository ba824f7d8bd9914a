"""A placement problem reduced to flat arrays, for searches that price millions of moves.

The reduction is approximate: workloads are blended and memory is overestimated. It gives plans,
which the evaluator judges, and never bounds.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.model.arrays import Floats, Ints
from shardplan.model.placement.bounds import candidates
from shardplan.model.placement.memory import memory_profile
from shardplan.model.placement.problem import Placement, PlacementProblem, Transfers


class Lists(NamedTuple):
    """List `i` is `items[starts[i] : starts[i + 1]]`."""

    starts: Ints
    items: Ints


class FlatGraph(NamedTuple):
    """Groups of colocated nodes, joined by nets: all the tensors that touch the same groups.

    Attributes
    ----------
    times
        Groups by devices.
    held, live
        The bytes that a group always takes, and the most that is live while it runs.
    pins, nets
        Each net's groups with its producer first, and each group's nets.
    copy_times, sends, volumes, stored
        Per net: staged time, the number and bytes of direct sends, and bytes of shared weights.
    strengths
        Per net, what cutting it typically costs.
    latencies, paces
        Devices by devices: seconds per send and per byte.
    copies, rooms
        Per device: whether it pays for staged transfers, and its capacity.
    """

    times: Floats
    held: Floats
    live: Floats
    pins: Lists
    nets: Lists
    copy_times: Floats
    sends: Floats
    volumes: Floats
    stored: Floats
    strengths: Floats
    latencies: Floats
    paces: Floats
    copies: NDArray[np.bool_]
    rooms: Floats


def flatten(problem: PlacementProblem) -> FlatGraph:
    """The problem as arrays over its groups of colocated nodes."""
    group_of = np.array(problem.group_of)
    latencies = problem.cluster.topology.latencies
    paces = 1 / problem.cluster.topology.bandwidths
    times = np.zeros((len(problem.groups), problem.num_devices))
    node_times = np.where(candidates(problem), problem.weighted_times, np.inf)
    np.add.at(times, group_of, node_times + _io_times(problem, latencies, paces))
    held, live = np.zeros(len(problem.groups)), np.zeros(len(problem.groups))
    np.add.at(held, group_of, np.max([work.held for work in problem.workloads], axis=0))
    np.maximum.at(live, group_of, _live_bytes(problem))
    nets = _merged_tensors(problem)
    for pins in [pins for pins in nets if len(pins) == 1]:
        held[pins[0]] += nets.pop(pins)[-1]
    copy_times, sends, volumes, stored = np.array([*nets.values()]).reshape(-1, 4).T.copy()
    memberships = ((group, net) for net, pins in enumerate(nets) for group in pins)
    return FlatGraph(
        times,
        held,
        live,
        as_lists(list(nets)),
        grouped(memberships, len(problem.groups)),
        copy_times,
        sends,
        volumes,
        stored,
        copy_times + sends * latencies.mean() + volumes * paces.mean(),
        latencies,
        paces,
        np.array([not device.is_cpu for device in problem.cluster.devices]),
        np.array([np.inf if room is None else float(room) for room in problem.capacities]),
    )


def group_homes(problem: PlacementProblem, placement: Placement) -> Ints:
    """The device of each group of colocated nodes."""
    return np.array([placement[members[0]] for members in problem.groups], dtype=np.int64)


def node_homes(problem: PlacementProblem, homes: Ints) -> Placement:
    """The placement that puts each node on its group's device."""
    return tuple(homes[problem.group_of].tolist())


def as_lists(lists: Sequence[Sequence[int]]) -> Lists:
    starts = np.cumsum([0, *map(len, lists)], dtype=np.int64)
    return Lists(starts, np.array([item for items in lists for item in items], dtype=np.int64))


def grouped(pairs: Iterable[tuple[int, int]], count: int) -> Lists:
    """For each key below `count`, the values that `pairs` gives it."""
    lists: list[list[int]] = [[] for _ in range(count)]
    for key, value in pairs:
        lists[key].append(value)
    return as_lists(lists)


def _merged_tensors(problem: PlacementProblem) -> dict[tuple[int, ...], Floats]:
    """Copy time, sends, volume and stored bytes, by pins."""
    workloads, group_of = problem.workloads, problem.group_of
    resident = np.array([tensor.resident for tensor in problem.tensors], dtype=bool)
    figures = np.zeros((len(problem.tensors), 4))
    for work in workloads:
        if problem.transfers is Transfers.STAGED:
            figures[:, 0] += work.weight * work.copy_times
        else:
            figures[:, 1] += work.weight * work.messages
            figures[:, 2] += work.weight * work.sizes
    figures[resident] = 0
    figures[resident, 3] = np.max([work.sizes for work in workloads], axis=0)[resident]
    nets: dict[tuple[int, ...], Floats] = defaultdict(lambda: np.zeros(4))
    for tensor, row in zip(problem.tensors, figures, strict=True):
        readers = {group_of[reader] for reader in tensor.readers}
        if tensor.producer is not None:
            producer = group_of[tensor.producer]
            nets[producer, *sorted(readers - {producer})] += row
        elif tensor.resident and readers:
            nets[tuple(sorted(readers))] += row
    return nets


def _io_times(problem: PlacementProblem, latencies: Floats, paces: Floats) -> Floats:
    """Nodes by devices: charges an input to its first reader and an output to its producer."""
    times = np.zeros((problem.num_nodes, problem.num_devices))
    io = problem.io_device
    if io is None or problem.transfers is Transfers.STAGED:
        return times
    for index, tensor in enumerate(problem.tensors):
        is_input = tensor.producer is None and not tensor.resident and tensor.readers
        node = tensor.readers[0] if is_input else tensor.producer if tensor.is_output else None
        if node is not None:
            for work in problem.workloads:
                latency = work.messages[index] * latencies[io]
                times[node] += work.weight * (latency + work.sizes[index] * paces[io])
    return times


def _live_bytes(problem: PlacementProblem) -> Ints:
    """Per node, what is live if one device runs everything. No device ever holds more."""
    weights = [i for i, tensor in enumerate(problem.tensors) if tensor.resident and tensor.readers]
    profiles = [
        memory_profile(problem, work, range(problem.num_nodes))
        - (work.held.sum() + work.sizes[weights].sum())
        for work in problem.workloads
    ]
    live: Ints = np.max(profiles, axis=0)
    return live
