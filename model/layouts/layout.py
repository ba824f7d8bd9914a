"""How an array lies on devices: a named mesh and a partition spec, as in JAX."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import index
from types import MappingProxyType

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.errors import InputError, unknown_name
from shardplan.model.layouts.boxes import Box, Shape

MAX_DEVICES = 16_384
MAX_AXES = 32

Axes = tuple[str, ...]
AxesLike = str | Sequence[str] | None


@dataclass(frozen=True, init=False)
class Mesh:
    """Devices in a grid with named axes, such as `Mesh({"x": 2, "y": 4})`.

    `devices` are positions in the cluster. They fill the grid row-major, and default to 0, 1, ...
    """

    names: Axes
    sizes: tuple[int, ...]
    devices: tuple[int, ...]

    def __init__(self, shape: Mapping[str, int], devices: Iterable[int] | None = None) -> None:
        sizes = tuple(map(index, shape.values()))
        count = math.prod(sizes)
        if min(sizes, default=1) < 1:
            raise InputError(f"every axis of a mesh needs a size of 1 or more, not {dict(shape)}")
        if count > MAX_DEVICES or len(sizes) > MAX_AXES:
            raise InputError(f"a mesh has at most {MAX_DEVICES:,} devices and {MAX_AXES} axes")
        members = tuple(range(count) if devices is None else map(index, devices))
        vars(self).update(names=tuple(shape), sizes=sizes, devices=members)
        if len(members) != count:
            raise InputError(f"the mesh {self} has {count} places but {len(members)} devices")
        if len(set(members)) < count:
            raise InputError(f"the mesh {self} lists device {_repeated(members)} twice")
        if min(members) < 0 or max(members) >= MAX_DEVICES:
            raise InputError(f"devices are numbered from 0 to {MAX_DEVICES - 1:,}")

    def __len__(self) -> int:
        return len(self.devices)

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.shape.items())

    @cached_property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.names, self.sizes, strict=True))

    def size(self, axes: Iterable[str]) -> int:
        """The number of devices along `axes` together."""
        return math.prod(self.shape[axis] for axis in axes)

    def groups(self, axes: Sequence[str]) -> Ints:
        """One row for each set of devices that differ only along `axes`, the first being major."""
        inner = [self.names.index(axis) for axis in axes]
        outer = [place for place in range(len(self.names)) if place not in inner]
        grid = np.array(self.devices, dtype=np.int64).reshape(self.sizes)
        return grid.transpose(outer + inner).reshape(-1, self.size(axes))

    def positions(self, axes: Sequence[str]) -> Ints:
        """Each device's position along `axes` together, in the order of `devices`."""
        places = np.arange(len(self), dtype=np.int64)
        position = np.zeros_like(places)
        for axis in axes:
            stride = math.prod(self.sizes[self.names.index(axis) + 1 :])
            position = position * self.shape[axis] + places // stride % self.shape[axis]
        return position


@dataclass(frozen=True, init=False)
class Layout:
    """Which tile of an array each device of a mesh holds.

    Attributes
    ----------
    spec
        For each dim, the axes that split it, major first. An entry may be given as None, a name
        or several names, like those of a `PartitionSpec`. Dims left out at the end are whole.
    partial
        Axes along which the tiles have yet to be summed.
    nested
        Where a dim does not divide evenly, whether each axis in turn splits what the one before
        left, as in DTensor. Otherwise the dim is split once, into tiles of the rounded-up size.
    """

    mesh: Mesh
    spec: tuple[Axes, ...]
    partial: Axes
    nested: bool

    def __init__(
        self,
        mesh: Mesh,
        spec: Iterable[AxesLike] = (),
        partial: AxesLike = None,
        nested: bool = False,
    ) -> None:
        dims = tuple(map(_axes, [spec] if isinstance(spec, str) else spec))
        pending = _axes(partial)
        used = [axis for axes in (*dims, pending) for axis in axes]
        for axis in used:
            if axis not in mesh.shape:
                raise InputError(unknown_name("mesh axis", str(axis), mesh.names))
        if len(set(used)) < len(used):
            raise InputError(f"the mesh axis {_repeated(used)!r} is used twice in one layout")
        pending = tuple(axis for axis in mesh.names if axis in pending)
        vars(self).update(mesh=mesh, spec=dims, partial=pending, nested=nested)

    def __str__(self) -> str:
        """The spec as it is typed on the command line, such as `(x*y, -) sum z`."""
        text = "(" + ", ".join("*".join(axes) or "-" for axes in self.spec) + ")"
        return f"{text} sum {'*'.join(self.partial)}" if self.partial else text

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of tiles along each dim of `spec`."""
        return tuple(self.mesh.size(axes) for axes in self.spec)

    @property
    def split(self) -> Axes:
        """The axes of every dim, in order."""
        return tuple(axis for axes in self.spec for axis in axes)

    @property
    def replicated(self) -> Axes:
        """The axes along which devices hold the same data."""
        return tuple(axis for axis in self.mesh.names if axis not in self.split + self.partial)

    @property
    def summands(self) -> int:
        """How many arrays have yet to be summed, which is 1 without `partial` axes."""
        return self.mesh.size(self.partial)

    def with_rank(self, rank: int) -> "Layout":
        """The same layout with an entry in `spec` for each of `rank` dims."""
        if len(self.spec) == rank:
            return self
        if len(self.spec) > rank:
            raise InputError(f"the spec {self} has {len(self.spec)} dims, but the array has {rank}")
        return Layout(
            self.mesh, self.spec + ((),) * (rank - len(self.spec)), self.partial, self.nested
        )

    def tiles(self, shape: Shape) -> Mapping[int, Box]:
        """Each device's tile. Those at the end of an uneven dim are short or empty."""
        return MappingProxyType(_tiles(self, tuple(shape)))

    def tile_shape(self, shape: Shape) -> Shape:
        """The shape of the largest tile."""
        return tuple(self.spans(shape)[0, :, 1].tolist())

    def spans(self, shape: Shape) -> Ints:
        """The tiles as an array indexed by place in the mesh, dim, and start or stop."""
        return _spans(self, tuple(shape))


@lru_cache(maxsize=4096)
def _spans(layout: Layout, shape: Shape) -> Ints:
    mesh = layout.mesh
    spans = np.zeros((len(mesh), len(shape), 2), dtype=np.int64)
    spans[:, :, 1] = shape
    for dim, axes in enumerate(layout.with_rank(len(shape)).spec):
        start, stop = spans[:, dim, 0], spans[:, dim, 1]
        for cut in [(axis,) for axis in axes] if layout.nested else [axes]:
            width = -((start - stop) // mesh.size(cut))
            start[:] = np.minimum(start + mesh.positions(cut) * width, stop)
            stop[:] = np.minimum(start + width, stop)
    spans.flags.writeable = False
    return spans


@lru_cache(maxsize=1024)
def _tiles(layout: Layout, shape: Shape) -> dict[int, Box]:
    boxes = (tuple(map(tuple, box)) for box in layout.spans(shape).tolist())
    return dict(zip(layout.mesh.devices, boxes, strict=True))


def _axes(entry: AxesLike) -> Axes:
    if entry is None or isinstance(entry, str):
        return () if entry is None else (entry,)
    if not isinstance(entry, Sequence):
        raise InputError(f"a spec entry is None, an axis name or a list of names, not {entry!r}")
    return tuple(entry)


def _repeated(items: Iterable[object]) -> object:
    return Counter(items).most_common(1)[0][0]
