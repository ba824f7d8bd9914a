"""Bounds on the largest load from one device alone, where both ends of a transfer pay for it."""

import math

import numpy as np
from ortools.graph.python.max_flow import SimpleMaxFlow

from shardplan.model.arrays import Floats
from shardplan.model.placement.bounds import candidates
from shardplan.model.placement.problem import Objective, PlacementProblem, Transfers
from shardplan.model.result import Status
from shardplan.solvers.core.backend import Request
from shardplan.solvers.core.cpsat import solve_cpsat
from shardplan.solvers.core.linear import ONE, ZERO, LinearModel, weighted_sum
from shardplan.solvers.placement.formulation import PlacementSearch

_TICKS = 2**36
"""The best plan's cost, in the units that times are rounded down to."""
_MAX_ANCHORS = 300


def prove_by_one_device(search: PlacementSearch, share: float) -> None:
    """Raises the search's bound where this method applies, in a share of the remaining time."""
    problem = search.problem
    applies = problem.objective is Objective.THROUGHPUT and problem.transfers is Transfers.STAGED
    if applies and len(problem.workloads) == 1 and search.plan and not search.finished:
        loads = _Loads(problem, search.cost)
        search.prove(loads.unit * _dearest_group(loads))
        for twins in problem.twins:
            if len(twins) > 1 and not search.finished:
                search.prove(loads.unit * _fair_share(loads, twins, search, share))


class _Loads:
    """What a device pays for a set of groups, in ticks. Anything above the ceiling is cut to it."""

    def __init__(self, problem: PlacementProblem, ceiling: float) -> None:
        self.problem, self.unit = problem, ceiling / _TICKS
        (workload,), group_of = problem.workloads, problem.group_of
        times = np.zeros((len(problem.groups), problem.num_devices))
        np.add.at(times, group_of, np.where(candidates(problem), problem.weighted_times, np.inf))
        self.exact_times: Floats = times / self.unit
        self.times = self.exact_times.clip(max=_TICKS).astype(np.int64)
        self._copies: dict[frozenset[int], int] = {}
        for tensor, time in zip(problem.tensors, workload.copy_times.tolist(), strict=True):
            if tensor.producer is not None:
                pins = frozenset(group_of[node] for node in (tensor.producer, *tensor.readers))
                ticks = self._copies.get(pins, 0) + workload.weight * time / self.unit
                self._copies[pins] = int(min(ticks, _TICKS))

    def copies(self, device: int) -> list[tuple[frozenset[int], int]]:
        """Sets of groups, and the cost of holding some of a set but not all."""
        pays = not self.problem.cluster.devices[device].is_cpu
        return [(pins, ticks) for pins, ticks in self._copies.items() if pays and len(pins) > 1]


def _dearest_group(loads: _Loads) -> int:
    """Some device runs each group, and the cheapest set that contains it is a minimum cut."""
    anchors = np.argsort(-loads.times.min(axis=1))[:_MAX_ANCHORS].tolist()
    cuts = [_least_loads(loads, twins[0], anchors) for twins in loads.problem.twins]
    return int(np.min(cuts, axis=0).max())


def _least_loads(loads: _Loads, device: int, anchors: list[int]) -> list[int]:
    network, sink = SimpleMaxFlow(), len(loads.times)
    for group, ticks in enumerate(loads.times[:, device].tolist()):
        network.add_arc_with_capacity(group, sink, ticks)
    for net, (pins, ticks) in enumerate(loads.copies(device)):
        inlet, outlet = sink + 2 * net + 1, sink + 2 * net + 2
        network.add_arc_with_capacity(inlet, outlet, ticks)
        for pin in pins:
            network.add_arc_with_capacity(pin, inlet, ticks)
            network.add_arc_with_capacity(outlet, pin, ticks)
    optimal = SimpleMaxFlow.OPTIMAL
    return [network.optimal_flow() if network.solve(a, sink) == optimal else 0 for a in anchors]


def _fair_share(loads: _Loads, twins: list[int], search: PlacementSearch, share: float) -> float:
    """One of several equal devices does at least their mean share of what the others leave."""
    work = loads.times[:, twins[0]].tolist()
    others = set(range(loads.problem.num_devices)).difference(twins)
    left = sum(work) - sum(_most_work(work, loads.exact_times[:, other]) for other in others)
    model = LinearModel()
    on = [model.boolean() for _ in work]
    compute = weighted_sum(zip(work, on, strict=True))
    model.at_most(ZERO + left // len(twins), compute)
    terms = [(1, compute)]
    for pins, ticks in loads.copies(twins[0]):
        some = model.maximum(on[pin] for pin in pins)
        terms.append((ticks, model.maximum([some + model.maximum(ONE - on[p] for p in pins) - 1])))
    model.objective = weighted_sum(terms)
    outcome = solve_cpsat(Request(model, search.share(share)))
    return 0.0 if outcome.status is Status.INFEASIBLE else min(outcome.bound, _TICKS)


def _most_work(work: list[int], times: Floats) -> int:
    """The most of `work` that a device can take within the ceiling, if groups could be divided."""
    room, taken = _TICKS * (1 + 1e-9), 0.0
    fitting = [
        (amount, time)
        for amount, time in zip(work, times.tolist(), strict=True)
        if amount and time <= room
    ]
    for amount, time in sorted(fitting, key=lambda pair: pair[1] / pair[0]):
        part = min(1.0, room / time) if time else 1.0
        room, taken = max(0.0, room - part * time), taken + part * amount
    return math.ceil(taken)
