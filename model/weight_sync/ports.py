"""`Network.time` as linear terms, for the bound, the routing heuristic and the solvers."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from shardplan.model.hardware.cluster import Cluster, Link
from shardplan.model.weight_sync.problem import Delivery, Route


class Port(NamedTuple):
    """A device's or a host's way in or out, or the wire of one pair on a mesh fabric.

    A host's port pays its latency once in a round, and the others once for each message.
    """

    name: tuple[object, ...]
    is_host: bool = False


class Ports:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.between = cache(self._between)

    def seconds_per_byte(self, delivery: Delivery, route: Route) -> dict[Port, float]:
        loads: dict[Port, float] = defaultdict(float)
        for _, sender, receiver in delivery.hops(route):
            link, ports = self.between(sender, receiver)
            for port in ports:
                loads[port] += 1 / link.bandwidth
        return loads

    def _between(self, sender: int, receiver: int) -> tuple[Link, tuple[Port, ...]]:
        """The link that a message takes, and the ports that it keeps busy."""
        cluster = self._cluster
        first, second = cluster.devices[sender], cluster.devices[receiver]
        ports: tuple[Port, ...] = Port(("out", sender)), Port(("in", receiver))
        if (first.name, second.name) not in cluster.links:
            if first.host != second.host:
                ports += Port(("out", first.host), True), Port(("in", second.host), True)
            elif first.mesh and second.mesh:
                ports = (Port(("wire", sender, receiver)),)
        return cluster.link(sender, receiver), ports
