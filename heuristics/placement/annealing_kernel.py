"""Simulated annealing (Kirkpatrick et al., 1983) with cluster moves (after Wolff, 1989).

Moving one operator cuts its large tensors and is nearly always refused. A cluster instead grows
until it reaches a cheap boundary, and a second cluster may then restore the balance.
"""

import math
from random import random, seed
from typing import NamedTuple

from shardplan.heuristics.placement.flat import FlatGraph, Lists
from shardplan.heuristics.placement.moves import Precedence, Tally, entry, kernel, makespan, move
from shardplan.model.arrays import Floats, Ints

SERIAL, THROUGHPUT, LATENCY = range(3)


class Rules(NamedTuple):
    """`neighbours` lists group g's successors at 2g and its predecessors at 2g + 1."""

    objective: int
    pipeline: bool
    neighbours: Lists
    softness: float
    overflow_price: float
    largest_cluster: float


class Trail(NamedTuple):
    """The moves that can be undone, and the candidates of the cluster that is growing."""

    groups: Ints
    sources: Ints
    frontier: Ints
    pulls: Floats


@entry
def anneal(
    graph: FlatGraph,
    order: Precedence,
    rules: Rules,
    tally: Tally,
    trail: Trail,
    temperature: float,
    steps: int,
    random_seed: int,
    best_homes: Ints,
    best_cost: float,
) -> float:
    """Takes steps at one temperature, and keeps any plan below `best_cost` in `best_homes`."""
    seed(random_seed)
    width = rules.softness * temperature
    span = makespan(order, tally) if rules.objective == LATENCY else 0.0
    energy = _energy(graph, rules, tally, width) + span
    for _ in range(steps):
        length = _propose(graph, rules, tally, trail, width)
        if not length:
            continue
        threshold = energy - temperature * math.log(1 - random())
        candidate, span = _energy(graph, rules, tally, width), 0.0
        if rules.pipeline and candidate <= threshold:
            span = makespan(order, tally)
            if rules.objective == LATENCY or span == math.inf:
                candidate += span
        if candidate > threshold:
            _undo(graph, tally, trail, length, 0)
            continue
        energy = candidate
        cost = span if rules.objective == LATENCY else _cost(rules, tally)
        if cost < best_cost * (1 - 1e-9) and not _overflow(graph, tally):
            best_cost = cost
            for group, home in enumerate(tally.homes):
                best_homes[group] = home
    return best_cost


@kernel
def _propose(graph: FlatGraph, rules: Rules, tally: Tally, trail: Trail, width: float) -> int:
    """Makes one or two cluster moves, and returns the length of the trail."""
    group, target = _border(graph, tally, -1)
    source = tally.homes[group]
    length = _grow(graph, rules, tally, trail, 0, group, target, width)
    if length and random() < 0.5:
        group, onward = _border(graph, tally, target)
        if random() < 0.5 and not rules.pipeline:
            onward = source
        length = _grow(graph, rules, tally, trail, length, group, onward, width)
    return length


@kernel
def _border(graph: FlatGraph, tally: Tally, home: int) -> tuple[int, int]:
    """A group, if possible on `home`, and a device for it: usually that of a neighbour."""
    starts, pins = graph.pins
    group, anywhere = 0, random() < 0.25 or not len(pins)
    for _ in range(100):
        if anywhere:
            group, target = _below(len(tally.homes)), _below(len(tally.loads))
        else:
            net = _below(len(starts) - 1)
            size = starts[net + 1] - starts[net]
            first, second = _below(size), 1 + _below(size - 1)
            group = pins[starts[net] + first]
            target = tally.homes[pins[starts[net] + (first + second) % size]]
        if tally.homes[group] != target and (home < 0 or tally.homes[group] == home):
            return group, target
    return group, _below(len(tally.loads))


@kernel
def _grow(
    graph: FlatGraph,
    rules: Rules,
    tally: Tally,
    trail: Trail,
    length: int,
    group: int,
    target: int,
    width: float,
) -> int:
    """Moves a growing cluster, then takes back all that came after its best size.

    In a pipeline, a group mostly drags along its successors, or its predecessors, on its device.
    """
    source, start = tally.homes[group], length
    if source == target:
        return length
    limit = int(rules.largest_cluster ** random())
    least = 1 + _below(limit) if random() < 0.5 else 1
    drags, side = rules.pipeline and random() < 0.8, _side(rules, tally, group, target)
    best_length, best_energy = start, math.inf
    trail.frontier[0], trail.pulls[group] = group, math.inf
    size = 1
    while size:
        strongest = 0
        for index in range(size):
            if trail.pulls[trail.frontier[index]] > trail.pulls[trail.frontier[strongest]]:
                strongest = index
        group = trail.frontier[strongest]
        forced = trail.pulls[group] == math.inf
        if not forced and length - start >= least:
            energy = _energy(graph, rules, tally, width)
            if energy < best_energy:
                best_length, best_energy = length, energy
        if length - start >= limit * (4 if forced else 1) or graph.times[group, target] == math.inf:
            break
        size -= 1
        trail.frontier[strongest], trail.pulls[group] = trail.frontier[size], 0.0
        trail.groups[length], trail.sources[length] = group, source
        length += 1
        move(graph, tally, group, target)
        for index in range(graph.nets.starts[group], graph.nets.starts[group + 1]):
            net = graph.nets.items[index]
            if tally.pins_on[net, source]:
                pull = (graph.strengths[net] / tally.pins_on[net, source] + 1e-30) * (
                    0.5 + random()
                )
                size = _pull(graph.pins, net, pull, tally, source, trail, size)
        if drags:
            size = _pull(rules.neighbours, 2 * group + side, math.inf, tally, source, trail, size)
    if not size and _energy(graph, rules, tally, width) < best_energy:
        best_length = length
    for index in range(size):
        trail.pulls[trail.frontier[index]] = 0.0
    _undo(graph, tally, trail, length, best_length)
    return best_length


@kernel
def _pull(
    lists: Lists, key: int, pull: float, tally: Tally, source: int, trail: Trail, size: int
) -> int:
    """Draws the listed groups that are still on `source` towards the cluster."""
    for index in range(lists.starts[key], lists.starts[key + 1]):
        group = lists.items[index]
        if tally.homes[group] == source:
            if not trail.pulls[group]:
                trail.frontier[size] = group
                size += 1
            trail.pulls[group] += pull
    return size


@kernel
def _side(rules: Rules, tally: Tally, group: int, target: int) -> int:
    """0 if the group moves towards its successors, and 1 if towards its predecessors."""
    starts, items = rules.neighbours
    first = _below(2)
    for side in (first, 1 - first):
        for index in range(starts[2 * group + side], starts[2 * group + side + 1]):
            if tally.homes[items[index]] == target:
                return side
    return first


@kernel
def _undo(graph: FlatGraph, tally: Tally, trail: Trail, length: int, keep: int) -> None:
    for index in range(length - 1, keep - 1, -1):
        move(graph, tally, trail.groups[index], trail.sources[index])


@kernel
def _energy(graph: FlatGraph, rules: Rules, tally: Tally, width: float) -> float:
    """The cost plus the price of overflow. Latency is left to `makespan`, but for a tie-break.

    A soft maximum lets throughput reward relief of the devices that are nearly the busiest.
    """
    energy = _cost(rules, tally)
    if rules.objective == THROUGHPUT:
        total = 0.0
        for load in tally.loads:
            total += math.exp((load - energy) / width)
        energy += width * math.log(total)
    elif rules.objective == LATENCY:
        energy *= 0.01
    return energy + rules.overflow_price * _overflow(graph, tally)


@kernel
def _cost(rules: Rules, tally: Tally) -> float:
    cost = 0.0
    for load in tally.loads:
        cost = max(cost, load) if rules.objective == THROUGHPUT else cost + load
    return cost


@kernel
def _overflow(graph: FlatGraph, tally: Tally) -> float:
    """The shares by which devices are overfull, plus a step so that none stays barely so."""
    overflow = 0.0
    for device, room in enumerate(graph.rooms):
        if tally.used[device] > room:
            # Room is negative where the graph's peak of live bytes exceeds the capacity.
            overflow += 0.02 + (tally.used[device] - room) / (abs(room) + 1)
    return overflow


@kernel
def _below(count: int) -> int:
    return int(random() * count)
