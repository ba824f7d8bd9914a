"""Compiled bookkeeping for a placement that changes one group at a time."""

from typing import NamedTuple

import numpy as np

from shardplan.heuristics.compiled import Function, jit
from shardplan.heuristics.placement.flat import FlatGraph
from shardplan.model.arrays import Floats, Ints


def entry(function: Function, **options: bool) -> Function:
    """Compiles a function that allocates nothing, and so need not count references."""
    return jit(function, _nrt=False, **options)


def kernel(function: Function) -> Function:
    """The same for a function that Python never calls, which then compiles faster."""
    return entry(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Tally(NamedTuple):
    """Each group's device, each net's pins per device, and each device's load and memory."""

    homes: Ints
    pins_on: Ints
    loads: Floats
    used: Floats


class Precedence(NamedTuple):
    """The forward edges between nodes and between groups, and room to walk them.

    A task is a stage, numbered as its device, or a node in a pool, numbered after the devices.
    """

    group_of: Ints
    sources: Ints
    targets: Ints
    times: Floats
    pools: Ints
    task_of: Ints
    first: Ints
    following: Ints
    waits: Ints
    ready: Ints
    starts: Floats


@entry
def recount(graph: FlatGraph, tally: Tally) -> None:
    """Fills a tally of zeros from its homes."""
    for group, home in enumerate(tally.homes):
        tally.loads[home] += graph.times[group, home]
        tally.used[home] += graph.held[group]
    for net in range(len(graph.stored)):
        for pin in range(graph.pins.starts[net], graph.pins.starts[net + 1]):
            tally.pins_on[net, tally.homes[graph.pins.items[pin]]] += 1
        _charge(graph, tally, net, 1.0)


@kernel
def move(graph: FlatGraph, tally: Tally, group: int, target: int) -> None:
    """Puts a group on the device `target`, and updates the loads and memory in `tally`."""
    source = tally.homes[group]
    tally.loads[source] -= graph.times[group, source]
    tally.loads[target] += graph.times[group, target]
    tally.used[source] -= graph.held[group]
    tally.used[target] += graph.held[group]
    for index in range(graph.nets.starts[group], graph.nets.starts[group + 1]):
        net = graph.nets.items[index]
        tally.homes[group] = source
        _charge(graph, tally, net, -1.0)
        tally.homes[group] = target
        tally.pins_on[net, source] -= 1
        tally.pins_on[net, target] += 1
        _charge(graph, tally, net, 1.0)
    tally.homes[group] = target


@kernel
def _charge(graph: FlatGraph, tally: Tally, net: int, sign: float) -> None:
    first = graph.pins.starts[net]
    source = tally.homes[graph.pins.items[first]]
    if tally.pins_on[net, source] == graph.pins.starts[net + 1] - first:
        tally.used[source] += sign * graph.stored[net]
        return
    for device in range(len(tally.loads)):
        if tally.pins_on[net, device]:
            tally.used[device] += sign * graph.stored[net]
            tally.loads[device] += sign * (
                graph.copies[device] * graph.copy_times[net]
                + graph.latencies[source, device] * graph.sends[net]
                + graph.paces[source, device] * graph.volumes[net]
            )


@kernel
def makespan(order: Precedence, tally: Tally) -> float:
    """The longest path through the tasks, which is infinite unless they form a pipeline."""
    num_devices, num_tasks = len(tally.loads), len(order.waits)
    for task in range(num_tasks):
        order.first[task], order.waits[task], order.starts[task] = -1, 0, 0.0
    for node, group in enumerate(order.group_of):
        home = tally.homes[group]
        task = num_devices + node if order.pools[home] else home
        order.task_of[node] = task
    for edge in range(len(order.sources)):
        task, reader = order.task_of[order.sources[edge]], order.task_of[order.targets[edge]]
        if task != reader:
            order.waits[reader] += 1
            order.following[edge], order.first[task] = order.first[task], edge
    num_ready = num_left = 0
    for task in range(num_tasks):
        if task < num_devices or order.task_of[task - num_devices] == task:
            order.ready[num_ready] = task
            num_ready += order.waits[task] == 0
            num_left += 1
    latest = 0.0
    while num_ready:
        num_ready, num_left = num_ready - 1, num_left - 1
        task = order.ready[num_ready]
        if task < num_devices:
            finish = order.starts[task] + (0.0 if order.pools[task] else tally.loads[task])
        else:
            node = task - num_devices
            finish = order.starts[task] + order.times[node, tally.homes[order.group_of[node]]]
        latest = max(latest, finish)
        edge = order.first[task]
        while edge >= 0:
            reader = order.task_of[order.targets[edge]]
            order.starts[reader] = max(order.starts[reader], finish)
            order.waits[reader] -= 1
            order.ready[num_ready] = reader
            num_ready += order.waits[reader] == 0
            edge = order.following[edge]
    return np.inf if num_left else latest
