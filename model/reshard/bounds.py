"""What holds for every plan: data that a device or a host lacks has to arrive there."""

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.hardware.capacity import overflows
from shardplan.model.layouts.pieces import common_volumes, holdings, most_lacking, volumes
from shardplan.model.reshard.evaluate import tile_bytes
from shardplan.model.reshard.problem import Objective, ReshardProblem


class TransferBound:
    """The least cost of getting from some `holdings` to others."""

    def __init__(self, problem: ReshardProblem) -> None:
        self._problem = problem
        topology = problem.cluster.topology
        self._inlet = topology.fastest_inlet
        self._hosts = topology.hosts
        self._by_hosts = self._hosts.any() and not topology.has_explicit_links
        self._neighbours = np.nonzero(self._hosts[:, None] == self._hosts)

    def cost(self, before: Ints, after: Ints) -> float:
        problem = self._problem
        lacking = problem.itemsize * most_lacking(before, after)
        if problem.objective is Objective.BYTES or not lacking:
            return lacking
        if problem.cluster.fits:
            return 0  # A measured collective may beat the rates of the links.
        crossing = problem.itemsize * self._most_on_a_host(before, after) if self._by_hosts else 0
        network = problem.cluster.network.time(crossing) if crossing else 0
        return max(self._inlet.time(lacking), network)

    def _most_on_a_host(self, before: Ints, after: Ints) -> int:
        """The most elements that a host lacks. Replicas on it share the weight of their tile."""
        first, second = self._neighbours
        old, new = (
            1 / np.bincount(first, (spans[first] == spans[second]).all(axis=(1, 2)))
            for spans in (before, after)
        )
        shared = common_volumes(after[first], before[second]) * old[second]
        lacking = new * (volumes(after) - np.bincount(first, shared))
        return round(float(np.bincount(self._hosts, lacking).max()))


def byte_floor(problem: ReshardProblem) -> int:
    """The most bytes of its target tile that any device lacks."""
    return problem.itemsize * most_lacking(*_ends(problem))


def lower_bound(problem: ReshardProblem) -> float:
    """A cost that no plan can beat, in the objective's unit: seconds or bytes."""
    return TransferBound(problem).cost(*_ends(problem))


def obstacle(problem: ReshardProblem) -> str | None:
    """Why no plan can exist, if the source or the target alone does not fit; otherwise None."""
    for name, layout in (("source", problem.source), ("target", problem.target)):
        if reasons := overflows(problem, tile_bytes(problem, layout), " for its tile"):
            return f"the {name} does not fit: {reasons[0]}"
    return None


def _ends(problem: ReshardProblem) -> tuple[Ints, Ints]:
    shape, num_devices = problem.shape, len(problem.cluster)
    return holdings(problem.source, shape, num_devices), holdings(
        problem.target, shape, num_devices
    )
