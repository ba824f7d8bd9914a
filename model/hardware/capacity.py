"""The devices' capacities as one array, and what to say when memory exceeds them."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.units import format_bytes

UNLIMITED = 2**62


def capacities(cluster: Cluster) -> Ints:
    """The bytes that a plan may use on each device, `UNLIMITED` where there is no limit."""
    limits = (device.capacity for device in cluster.devices)
    return np.array([UNLIMITED if limit is None else limit for limit in limits], dtype=np.int64)


def with_capacities(cluster: Cluster, limits: Ints) -> Cluster:
    """The same cluster with these bytes on each device, and no headroom."""
    devices = (
        replace(device, memory=None if limit >= UNLIMITED else limit, headroom=0)
        for device, limit in zip(cluster.devices, limits.tolist(), strict=True)
    )
    return replace(cluster, devices=tuple(devices))


class OnCluster(Protocol):
    @property
    def cluster(self) -> Cluster: ...

    @property
    def capacities(self) -> Ints: ...


def overflows(problem: OnCluster, memory: Ints, purpose: str = "") -> list[str]:
    """A sentence for each device that lacks memory, the worst first."""
    limits, names = problem.capacities, problem.cluster.names
    excess = memory - limits
    return [
        f"device {names[device]} needs {format_bytes(memory[device])}{purpose} but has "
        f"{format_bytes(limits[device])}, which is {format_bytes(excess[device])} short"
        for device in sorted(np.flatnonzero(excess > 0), key=lambda device: -excess[device])
    ]
