"""A greedy placement that prices transfers and looks past nodes that do not fit."""

import math
from collections.abc import Callable, Iterator

from shardplan.heuristics.clock import check_time, in_time
from shardplan.heuristics.placement.order import device_orders, even_load, pipeline_blocks
from shardplan.heuristics.placement.packing import DeviceMemory
from shardplan.model.placement.evaluate import cheapest
from shardplan.model.placement.problem import Objective, Placement, PlacementProblem
from shardplan.model.placement.timing import transfer_time
from shardplan.model.result import Limits


def greedy(problem: PlacementProblem, limits: Limits) -> Placement | None:
    """The best of one pass that picks a device per node and a few that fill devices in turn."""
    return cheapest(problem, list(in_time(_passes(problem))))


def _passes(problem: PlacementProblem) -> Iterator[Placement]:
    for order in device_orders(problem):
        yield from _fillings(problem, order)
    if not problem.contiguous and (plan := _cheapest_next(problem)):
        yield plan


class _Partial:
    """A placement under construction, with the load and memory of each device."""

    def __init__(self, problem: PlacementProblem) -> None:
        self.problem = problem
        self.homes: dict[int, int] = {}
        self.loads = [0.0] * problem.num_devices
        self._memories = [DeviceMemory(problem, capacity) for capacity in problem.capacities]
        self._present: set[tuple[int, int]] = set()
        self._time_of: Callable[[int, int], float] = problem.weighted_times.item

    def price(self, nodes: list[int], device: int) -> float:
        """The time to run the nodes on the device and to fetch the inputs that it lacks."""
        time = sum(self._time_of(node, device) for node in nodes)
        for tensor in {t for node in nodes for t in self.problem.reads[node]}:
            if (tensor, device) not in self._present:
                time += self._fetch_time(tensor, device)
        return time

    def try_put(self, nodes: list[int], device: int, price: float) -> bool:
        if price == math.inf or not self._memories[device].try_add(nodes):
            return False
        self.loads[device] += price
        self.homes |= dict.fromkeys(nodes, device)
        self._present.update((t, device) for node in nodes for t in self.problem.reads[node])
        return True

    def placement(self) -> Placement:
        return tuple(self.homes[node] for node in range(self.problem.num_nodes))

    def _fetch_time(self, index: int, device: int) -> float:
        problem, producer = self.problem, self.problem.tensors[index].producer
        source = problem.io_device if producer is None else self.homes.get(producer)
        return 0.0 if source is None else transfer_time(problem, index, source, device)


def _cheapest_next(problem: PlacementProblem) -> Placement | None:
    """Gives each node to the device with room that adds the least to the objective."""
    partial = _Partial(problem)
    balances = problem.objective is Objective.THROUGHPUT
    for nodes in problem.groups:
        check_time()
        prices = [partial.price(nodes, device) for device in range(problem.num_devices)]
        scores = [
            price + balances * load for price, load in zip(prices, partial.loads, strict=True)
        ]
        ranked = sorted(range(problem.num_devices), key=scores.__getitem__)
        if not any(partial.try_put(nodes, device, prices[device]) for device in ranked):
            return None
    return partial.placement()


def _fillings(problem: PlacementProblem, order: list[int]) -> Iterator[Placement]:
    """Pipelines along `order`: one with full stages and, for throughput, one with even ones."""
    blocks = pipeline_blocks(problem)
    balances = problem.objective is Objective.THROUGHPUT
    if balances and (even := _fill(problem, blocks, order, even_load(problem))):
        yield even
    elif full := _fill(problem, blocks, order, math.inf):
        yield full


def _fill(
    problem: PlacementProblem, blocks: list[list[int]], order: list[int], target: float
) -> Placement | None:
    """Moves to the next device when one is out of memory or has passed the target load."""
    partial = _Partial(problem)
    stage = 0
    for nodes in blocks:
        check_time()
        while True:
            device = order[stage]
            price = partial.price(nodes, device)
            has_time = stage == len(order) - 1 or partial.loads[device] + price / 2 <= target
            if (has_time or not partial.loads[device]) and partial.try_put(nodes, device, price):
                break
            stage += 1
            if stage == len(order):
                return None
    return partial.placement()
