"""What holds for every plan: data that a device or a host lacks has to arrive there."""

import math

import numpy as np

from shardplan.model.hardware.cluster import Cluster, Link
from shardplan.model.layouts.layout import Ints
from shardplan.model.layouts.pieces import common_volumes, holdings, most_lacking, volumes
from shardplan.model.reshard.evaluate import overflows, tile_bytes
from shardplan.model.reshard.problem import Objective, ReshardProblem


class Floor:
    """The least cost of getting from some `holdings` to others."""

    def __init__(self, problem: ReshardProblem) -> None:
        self._problem = problem
        self._inlet = _fastest_inlet(problem.cluster)
        self._hosts = host_numbers(problem.cluster)
        self._by_hosts = self._hosts.any() and not problem.cluster.links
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
    return Floor(problem).cost(*_ends(problem))


def obstacle(problem: ReshardProblem) -> str | None:
    for name, layout in (("source", problem.source), ("target", problem.target)):
        for reason in overflows(problem, tile_bytes(problem, layout), " for its tile"):
            return f"the {name} does not fit: {reason}"
    return None


def host_numbers(cluster: Cluster) -> Ints:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(device.host, len(numbers)) for device in cluster.devices])


def _ends(problem: ReshardProblem) -> tuple[Ints, Ints]:
    shape, num_devices = problem.shape, len(problem.cluster)
    return holdings(problem.source, shape, num_devices), holdings(
        problem.target, shape, num_devices
    )


def _fastest_inlet(cluster: Cluster) -> Link:
    """A link that is at least as fast as all the ways into one device together."""
    ports = {port for device in cluster.devices for port in (device.bus, device.fabric) if port}
    links = {*ports, *cluster.links.values()}
    if host_numbers(cluster).any():
        links.add(cluster.network)
    bandwidth = max(link.bandwidth for link in links)
    separate_wires = any(device.mesh for device in cluster.devices)
    return Link(math.inf if separate_wires else bandwidth, min(link.latency for link in links))
