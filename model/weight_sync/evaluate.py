"""A plan for many arrays, and its evaluator.

Parcels leave their senders in waves. Round `r` carries wave `r` and the relays of wave `r - 1`.
In a round, all that one device has for another is packed into one buffer on each of the two.
If blocks that share a scale span source tiles, two rounds for their maxima come before all others.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.hardware.capacity import overflows
from shardplan.model.layouts.pieces import totals
from shardplan.model.result import Evaluation
from shardplan.model.weight_sync.problem import Delivery, Route, SyncProblem, Template

Routing = tuple[Route, ...]
"""A route for each delivery of a template."""


@dataclass(frozen=True)
class Routed:
    """For each parcel of the problem, the number of its routing."""

    routed_by: tuple[int, ...]
    routings: tuple[Routing, ...]

    def routing(self, parcel: int) -> Routing:
        return self.routings[self.routed_by[parcel]]


@dataclass(frozen=True)
class SyncPlan(Routed):
    """Also each parcel's wave. A wave may be empty, which lets the relays before it run alone."""

    waves: tuple[int, ...]

    @property
    def num_waves(self) -> int:
        return 1 + max(self.waves)


@dataclass(frozen=True, eq=False)
class Copies:
    """One row for each copy: its sender, its receiver and its bytes."""

    rows: Ints

    def buffers(self, num_devices: int) -> Ints:
        senders, receivers, sizes = self.rows.T
        return totals(senders, sizes, num_devices) + totals(receivers, sizes, num_devices)


@dataclass(frozen=True, eq=False)
class RoundCost:
    """Predicted seconds, the bytes that move and the messages they make, and bytes by device."""

    seconds: float
    moved: int
    messages: int
    memory: Ints


def copies(template: Template, part: int, routing: Routing) -> list[Copies]:
    """What moves in a parcel's own round, and what in the next."""
    rows = [
        (*hop, size)
        for delivery, size, route in zip(
            template.deliveries, template.sizes(part), routing, strict=True
        )
        for hop in delivery.hops(route)
        if size
    ]
    table = np.array(rows, dtype=np.int64).reshape(-1, 4)
    return [Copies(table[table[:, 0] == delay, 1:]) for delay in (0, 1)]


def parcel_copies(problem: SyncProblem, routed: Routed) -> list[Sequence[Copies]]:
    """The `copies` of each parcel. Equal parcels with one routing share theirs."""

    @cache
    def shared(template: Template, part: int, routed_by: int) -> Sequence[Copies]:
        return copies(template, part, routed.routings[routed_by])

    parcels = zip(problem.parcels, routed.routed_by, strict=True)
    return [shared(parcel.template, parcel.part, routed_by) for parcel, routed_by in parcels]


def evaluate(problem: SyncProblem, schedule: SyncPlan) -> Evaluation:
    """When the last transfer ends, and each device's peak memory."""
    if reason := next(faults(problem, schedule), None):
        return Evaluation(0, (reason,))
    rounds = maxima_costs(problem) + round_costs(problem, schedule)
    memory = np.max([cost.memory for cost in rounds], axis=0)
    return Evaluation(
        sum(cost.seconds for cost in rounds),
        tuple(overflows(problem, memory)),
        dict(zip(problem.cluster.names, memory.tolist(), strict=True)),
    )


def faults(problem: SyncProblem, schedule: SyncPlan) -> Iterator[str]:
    parcels, waves = problem.parcels, schedule.waves
    if not len(parcels) == len(waves) == len(schedule.routed_by):
        yield f"it must give a wave and a routing for each of {len(parcels)} parcels"
        return
    checked = set()
    for number, (parcel, routed_by) in enumerate(zip(parcels, schedule.routed_by, strict=True)):
        name = problem.arrays[parcel.array].name
        if not 0 <= waves[number] < 2 * len(parcels):
            yield f"the wave of {name} must lie between 0 and {2 * len(parcels) - 1}"
        if not parcel.is_first and waves[number] < waves[number - 1]:
            yield f"the parts of {name} are out of order"
        if not 0 <= routed_by < len(schedule.routings):
            yield f"{name} has no routing"
        elif (parcel.template, routed_by) not in checked:
            checked.add((parcel.template, routed_by))
            if not _suits(parcel.template.deliveries, schedule.routings[routed_by]):
                yield f"the routing of {name} lacks a route, or has a wrong sender or relay"


def round_costs(problem: SyncProblem, schedule: SyncPlan) -> list[RoundCost]:
    """The seconds, traffic and memory of each round, with a last one for the final relays."""
    num_devices, num_rounds = len(problem.cluster), schedule.num_waves + 1
    growth = np.zeros((num_rounds, num_devices), dtype=np.int64)
    contents: list[Counter[Copies]] = [Counter() for _ in range(num_rounds)]
    loads = parcel_copies(problem, schedule)
    for parcel, wave, (direct, relayed) in zip(problem.parcels, schedule.waves, loads, strict=True):
        growth[wave] += problem.allocated(parcel)
        growth[wave + 1] -= problem.freed(parcel)
        contents[wave][direct] += 1
        contents[wave + 1][relayed] += 1
    price = cache(partial(_price, problem))
    costs = [price(frozenset(content.items())) for content in contents]
    residents = problem.held_at_start + growth.cumsum(axis=0)
    return [replace(c, memory=c.memory + held) for c, held in zip(costs, residents, strict=True)]


def maxima_copies(problem: SyncProblem) -> list[Counter[Copies]]:
    """What moves in each of the rounds that combine block maxima. There are two, or none."""
    rounds: list[Counter[Copies]] = [Counter(), Counter()]
    for template, count in Counter(p.template for p in problem.parcels if p.is_first).items():
        for turn, content in enumerate(rounds if len(template.maxima) else ()):
            content[Copies(template.maxima[template.maxima[:, 0] == turn, 1:])] = count
    return rounds if any(rounds) else []


def maxima_costs(problem: SyncProblem) -> list[RoundCost]:
    """The costs of the rounds that combine block maxima, which are the same in every plan."""
    costs = [_price(problem, frozenset(content.items())) for content in maxima_copies(problem)]
    return [replace(cost, memory=cost.memory + problem.held_at_start) for cost in costs]


def received_bytes(problem: SyncProblem, schedule: SyncPlan) -> Ints:
    """By device, all the bytes that it receives."""
    content = Counter(each for both in parcel_copies(problem, schedule) for each in both)
    received = np.zeros(len(problem.cluster), dtype=np.int64)
    for each, count in sum(maxima_copies(problem), content).items():
        received += count * totals(each.rows[:, 1], each.rows[:, 2], len(received))
    return received


def _price(problem: SyncProblem, content: frozenset[tuple[Copies, int]]) -> RoundCost:
    """A round with each of some copies several times. Its memory is that of the buffers alone."""
    repeated = (each.rows * (1, 1, count) for each, count in content)
    moving = Copies(np.concatenate([np.empty((0, 3), dtype=np.int64), *repeated]))
    senders, receivers, sizes = moving.rows.T
    messages = len(np.unique(senders * len(problem.cluster) + receivers))
    seconds = problem.costs.exchange_time(senders, receivers, sizes) if messages else 0.0
    return RoundCost(seconds, int(sizes.sum()), messages, moving.buffers(len(problem.cluster)))


def _suits(deliveries: Sequence[Delivery], routing: Routing) -> bool:
    return len(deliveries) == len(routing) and all(
        sender in delivery.holders and relay in (None, *delivery.receivers)
        for delivery, (sender, relay) in zip(deliveries, routing, strict=True)
    )


def obstacle(problem: SyncProblem) -> str | None:
    """Why no plan can exist, if the arrays do not fit at the start or the end; otherwise None."""
    for moment, resident in zip(("start", "end"), problem.resident, strict=True):
        if reasons := overflows(problem, resident, " for its tiles"):
            return f"the arrays do not fit at the {moment}: {reasons[0]}"
    for cost in maxima_costs(problem):
        if reasons := overflows(problem, cost.memory):
            return f"the maxima of blocks that span devices do not fit: {reasons[0]}"
    return None
