"""Many arrays that change layout together, such as a model's weights."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError, located
from shardplan.model.hardware.capacity import capacities
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.hardware.topology import Port, Topology
from shardplan.model.layouts.boxes import Box, Shape, halves, overlap, volume
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.pieces import holders, holdings, missing_pieces, volumes
from shardplan.model.layouts.tiled_arrays import check_array, item_bytes

MAX_ARRAYS = MAX_PARCELS = 100_000
MAX_PIECES = 2_000_000
MAX_PARTS = 256


@dataclass(frozen=True)
class Change:
    """What happens to an array, whatever it is called. Equal changes are planned once."""

    shape: Shape
    dtype: str
    source: Layout
    target: Layout
    target_dtype: str

    @property
    def sent_dtype(self) -> str:
        """A cast happens before sending, unless it widens and loses nothing."""
        widens = item_bytes(self.dtype) < item_bytes(self.target_dtype)
        return (
            self.dtype
            if widens and np.can_cast(self.dtype, self.target_dtype)
            else self.target_dtype
        )

    @cached_property
    def kept(self) -> dict[int, Box]:
        """By device, the part of its target tile that it has from the start."""
        old, new = self.source.tiles(self.shape), self.target.tiles(self.shape)
        common = {device: overlap(old[device], new[device]) for device in new if device in old}
        return {device: box for device, box in common.items() if volume(box)}


class Entry(NamedTuple):
    name: str
    target_name: str
    change: Change


class Route(NamedTuple):
    """A holder sends to every receiver, or only to `relay`, which passes it on a round later."""

    sender: int
    relay: int | None = None


class Delivery(NamedTuple):
    """A box that some devices hold, and that some devices of one host lack."""

    box: Box
    holders: tuple[int, ...]
    receivers: tuple[int, ...]

    def routes(self) -> list[Route]:
        relays = self.receivers if len(self.receivers) > 1 else ()
        return [Route(sender, relay) for sender in self.holders for relay in (None, *relays)]

    def hops(self, route: Route) -> list[tuple[int, int, int]]:
        """The delay in rounds, the sender and the receiver of each copy."""
        sender, relay = route
        if relay is None:
            return [(0, sender, receiver) for receiver in self.receivers]
        return [(0, sender, relay), *((1, relay, r) for r in self.receivers if r != relay)]

    def seconds_per_byte(self, route: Route, topology: Topology) -> dict[Port, float]:
        """How long each byte of the box keeps each port busy on this route."""
        loads: dict[Port, float] = defaultdict(float)
        for _, sender, receiver in self.hops(route):
            for port in topology.ports(sender, receiver):
                loads[port] += 1 / topology.link(sender, receiver).bandwidth
        return loads


@dataclass(frozen=True, eq=False)
class Template:
    """What the arrays of one `Change` have to move, and their bytes on each device."""

    deliveries: tuple[Delivery, ...]
    itemsize: int
    source_bytes: Ints
    target_bytes: Ints
    parts: int = 1

    def boxes(self, part: int) -> list[Box]:
        return [halves(delivery.box, self.parts)[part] for delivery in self.deliveries]

    def sizes(self, part: int) -> list[int]:
        return [self.itemsize * volume(box) for box in self.boxes(part)]


class Parcel(NamedTuple):
    """What a plan puts in a wave: one part of every delivery of an array."""

    array: int
    template: Template
    part: int

    @property
    def is_first(self) -> bool:
        return self.part == 0

    @property
    def is_last(self) -> bool:
        return self.part == self.template.parts - 1


@dataclass(frozen=True)
class SyncProblem:
    """Named arrays on one cluster.

    Attributes
    ----------
    donate
        Whether an array's source is freed once it has been sent.
    preallocated
        Whether the targets exist from the start, or each from its array's first wave.
    spare
        The bytes that a device may use beyond the larger of its `resident` figures.
    """

    arrays: tuple[Entry, ...]
    cluster: Cluster
    donate: bool = False
    preallocated: bool = False
    spare: int | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.arrays) <= MAX_ARRAYS:
            raise InputError(f"expected 1 to {MAX_ARRAYS:,} arrays, not {len(self.arrays):,}")
        for names in ([a.name for a in self.arrays], [a.target_name for a in self.arrays]):
            name, count = Counter(names).most_common(1)[0]
            if count > 1:
                raise InputError(f"{count} arrays are named {name!r}")
        for change, name in {entry.change: entry.name for entry in self.arrays[::-1]}.items():
            with located(name):
                item_bytes(change.target_dtype)
                check_array(
                    change.shape, change.dtype, (change.source, change.target), self.cluster
                )
                if change.source.summands > 1 or change.target.summands > 1:
                    raise InputError("an array with pending sums must be resharded by itself")

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.cluster)

    @cached_property
    def capacities(self) -> Ints:
        limits = capacities(self.cluster)
        if self.spare is None:
            return limits
        return np.asarray(np.minimum(limits, np.maximum(*self.resident) + self.spare))

    @cached_property
    def resident(self) -> tuple[Ints, Ints]:
        """By device, the bytes of arrays before the first wave and after the last."""
        sources, targets = (np.zeros(len(self.cluster), dtype=np.int64) for _ in range(2))
        for change, count in Counter(entry.change for entry in self.arrays).items():
            sources += count * self._bytes(change.shape, change.dtype, change.source)
            targets += count * self._bytes(change.shape, change.target_dtype, change.target)
        return sources + targets * self.preallocated, targets + sources * (not self.donate)

    @cached_property
    def parcels(self) -> tuple[Parcel, ...]:
        counts = Counter(entry.change for entry in self.arrays)
        if sum(len(missing_pieces(c.shape, c.source, c.target)) for c in counts) > MAX_PIECES:
            raise InputError(f"the distinct arrays have more than {MAX_PIECES:,} pieces to move")
        templates = {change: self._template(change) for change in counts}
        if sum(counts[change] * each.parts for change, each in templates.items()) > MAX_PARCELS:
            raise InputError(
                f"so little spare memory cuts the arrays into over {MAX_PARCELS:,} parts"
            )
        return tuple(
            Parcel(array, templates[entry.change], part)
            for array, entry in enumerate(self.arrays)
            for part in range(templates[entry.change].parts)
        )

    def allocated(self, parcel: Parcel) -> Ints:
        """By device, the bytes that are taken for good when the parcel's wave starts."""
        return parcel.template.target_bytes * (parcel.is_first and not self.preallocated)

    def freed(self, parcel: Parcel) -> Ints:
        """By device, the bytes that are given back once the parcel has left its senders."""
        return parcel.template.source_bytes * (parcel.is_last and self.donate)

    def _bytes(self, shape: Shape, dtype: str, layout: Layout) -> Ints:
        return item_bytes(dtype) * volumes(holdings(layout, shape, len(self.cluster)))

    def _template(self, change: Change) -> Template:
        pieces = missing_pieces(change.shape, change.source, change.target)
        replicas = list(map(tuple, holders(change.source).tolist()))
        near = defaultdict(list)
        for piece, device in enumerate(pieces.receivers.tolist()):
            host = self.cluster.devices[device].host
            near[pieces.box(piece), replicas[pieces.tiles[piece]], host].append(device)
        template = Template(
            tuple(Delivery(*key[:2], tuple(receivers)) for key, receivers in near.items()),
            item_bytes(change.sent_dtype),
            self._bytes(change.shape, change.dtype, change.source),
            self._bytes(change.shape, change.target_dtype, change.target),
        )
        return replace(template, parts=self._parts(template)) if change.shape else template

    def _parts(self, template: Template) -> int:
        """The least power of two at which a part's buffers take at most half the spare memory."""
        worst = np.zeros_like(self.capacities)
        for delivery, size in zip(template.deliveries, template.sizes(0), strict=True):
            worst[[*delivery.holders, *delivery.receivers]] += size * len(delivery.receivers)
        spare = np.maximum(self.capacities - np.maximum(*self.resident), 1)
        needed = int((-(-2 * worst // spare)).max())
        return min(1 << max(needed - 1, 0).bit_length(), MAX_PARTS)
