"""Devices, and the links between them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from shardplan.model.communication.fits import Fit
from shardplan.model.errors import InputError, unknown_name

CPU = "cpu"


@dataclass(frozen=True)
class Link:
    """A one-way connection: `bandwidth` in bytes per second, `latency` in seconds."""

    bandwidth: float = math.inf
    latency: float = 0.0

    def time(self, size: float) -> float:
        """Predicted seconds to send `size` bytes."""
        return self.latency + size / self.bandwidth

    def joined(self, other: "Link") -> "Link":
        """The connection between two ports, which is as slow as the slower one."""
        return Link(min(self.bandwidth, other.bandwidth), max(self.latency, other.latency))


UNIFORM_LINK = Link(50e9, 5e-6)
"""What is assumed where no cluster is given."""


@dataclass(frozen=True)
class Device:
    """One processor with its own memory. Units are bytes and seconds.

    Attributes
    ----------
    kind
        "cpu", or any other word for an accelerator.
    memory
        None means unlimited.
    headroom
        What plans leave free: a share of the memory if below 1, otherwise bytes.
    flops
        Operations per second by dtype name. Other dtypes run at the "float32" rate.
    bus
        The device's port to its host.
    fabric
        Its port to the other devices on the host that have one, such as NVLink.
    unsupported
        Operator types that it cannot run.
    mesh
        Whether `fabric` is a separate wire to each of those devices, not one port to a switch.
    """

    name: str
    kind: str = "gpu"
    host: str = "host0"
    memory: int | None = None
    headroom: float = 0
    flops: Mapping[str, float] = field(default_factory=dict)
    memory_bandwidth: float = math.inf
    launch_latency: float = 0.0
    bus: Link = Link()
    fabric: Link | None = None
    unsupported: frozenset[str] = frozenset()
    mesh: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.kind == CPU

    @property
    def capacity(self) -> int | None:
        """The bytes that a plan may use, or None without a limit."""
        if self.memory is None:
            return None
        reserved = self.headroom * self.memory if self.headroom < 1 else self.headroom
        return max(0, self.memory - math.ceil(reserved))

    def compute_time(self, flops: float, traffic: float, dtype: str) -> float:
        """Predicted seconds for one kernel that reads and writes `traffic` bytes (roofline)."""
        rate = self.flops.get(dtype, self.flops.get("float32"))
        if rate is None:
            raise InputError(f"device {self.name!r} needs `tflops` or a `preset` to price a model")
        return self.launch_latency + max(flops / rate, traffic / self.memory_bandwidth)


@dataclass(frozen=True)
class Cluster:
    """Devices on one or more hosts. Plans refer to a device by its index in `devices`.

    Attributes
    ----------
    network
        Each host's port to the other hosts.
    links
        Connections, by pair of device names, that replace what the ports would give.
    pins
        Node-name pattern to the device that must run those nodes.
    colocate
        Lists of node-name patterns; the nodes that one list matches share a device.
    fits
        Measured times of collectives, which correct what the links predict.
    """

    devices: tuple[Device, ...]
    network: Link = Link()
    links: Mapping[tuple[str, str], Link] = field(default_factory=dict)
    pins: Mapping[str, str] = field(default_factory=dict)
    colocate: tuple[tuple[str, ...], ...] = ()
    fits: tuple[Fit, ...] = ()

    def __post_init__(self) -> None:
        if not self.devices:
            raise InputError("a cluster needs at least one device")
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} devices are named {name!r}")
        ends = (end for pair in self.links for end in pair)
        for name in dict.fromkeys([*self.pins.values(), *ends]):
            self.index(name)
        if len({(fit.collective, fit.ranks, fit.hosts) for fit in self.fits}) < len(self.fits):
            raise InputError("two fits are for the same collective, ranks and hosts")
        for fit in self.fits:
            self.spread(fit.ranks, fit.hosts)

    def __len__(self) -> int:
        return len(self.devices)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(device.name for device in self.devices)

    @cached_property
    def port_classes(self) -> tuple[int, ...]:
        """A number for each device, which those with equal ports share."""
        numbers: dict[object, int] = {}
        ports = ((device.bus, device.fabric, device.mesh) for device in self.devices)
        return tuple(numbers.setdefault(port, len(numbers)) for port in ports)

    def index(self, name: str) -> int:
        """The position of the device called `name`."""
        if name not in self.names:
            raise InputError(unknown_name("device", name, self.names))
        return self.names.index(name)

    def link(self, source: int, target: int) -> Link:
        """The connection that carries data from one device to another."""
        sender, receiver = self.devices[source], self.devices[target]
        if source == target:
            return Link()
        if link := self.links.get((sender.name, receiver.name)):
            return link
        if sender.host != receiver.host:
            return self.network
        if sender.fabric and receiver.fabric:
            return sender.fabric.joined(receiver.fabric)
        return sender.bus.joined(receiver.bus)

    def spread(self, num_ranks: int, num_hosts: int) -> tuple[int, ...]:
        """The devices of a job with equally many ranks on each host, accelerators first."""
        by_host: dict[str, list[int]] = {}
        for index, device in sorted(enumerate(self.devices), key=lambda pair: pair[1].is_cpu):
            by_host.setdefault(device.host, []).append(index)
        each = num_ranks // num_hosts
        roomy = [indices[:each] for indices in by_host.values() if len(indices) >= each]
        if len(roomy) < num_hosts:
            raise InputError(
                f"the measurements need {num_hosts} host(s) of {each} devices, "
                f"and the cluster has {len(roomy)}"
            )
        return tuple(index for indices in roomy[:num_hosts] for index in indices)

    def with_memory(self, memory: int) -> "Cluster":
        """The same cluster with `memory` bytes on each accelerator."""
        devices = tuple(d if d.is_cpu else replace(d, memory=memory) for d in self.devices)
        return replace(self, devices=devices)


def uniform_cluster(num_devices: int, link: Link = UNIFORM_LINK) -> Cluster:
    """Devices "0", "1" and so on, with unlimited memory and the same link between any two."""
    return Cluster(tuple(Device(str(index), bus=link) for index in range(num_devices)), link)
