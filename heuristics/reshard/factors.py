"""Layouts as the search sees them: factors of one flat list of devices, with no axis names.

A factor gives the device at position `p` of the list the digit `p // stride % size`. A mesh axis
is a factor, and so is any part of an axis, or several neighbouring axes together. Layouts that
differ only in their names, or in how their meshes are folded, are therefore one and the same.

On 8 devices as x=2, y=4, the axis y is `Factor(stride=1, size=4)` and x is `Factor(4, 2)`. A dim
split by x and then y has the single factor `Factor(1, 8)`, as it would on a mesh of one axis.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.reshard.steps import Groups, as_groups


class Factor(NamedTuple):
    stride: int
    size: int

    @property
    def end(self) -> int:
        return self.stride * self.size

    def contains(self, other: "Factor") -> bool:
        return other.stride % self.stride == 0 and self.end % other.end == 0


Devices = tuple[int, ...]
Factors = tuple[Factor, ...]
TileCounts = tuple[int, ...]
"""The number of tiles in each dim, and then the number of summands."""


class FactoredLayout(NamedTuple):
    """The factors that split each dim, major first, and those along which sums are pending."""

    dims: tuple[Factors, ...]
    pending: Factors = ()

    @property
    def counts(self) -> TileCounts:
        return tuple(map(size_of, (*self.dims, self.pending)))

    @property
    def factors(self) -> list[Factor]:
        return [factor for factors in (*self.dims, self.pending) for factor in factors]


def divisors(number: int) -> tuple[int, ...]:
    """All divisors in ascending order, 1 and the number included."""
    return tuple(divisor for divisor in range(1, number + 1) if number % divisor == 0)


def size_of(factors: Iterable[Factor]) -> int:
    """Into how many parts these factors divide the devices."""
    return math.prod(factor.size for factor in factors)


def extended(factors: Factors, minor: Factor) -> Factors:
    """Appends a factor, and joins it to the one before if they are neighbours."""
    if factors and factors[-1].stride == minor.end:
        return (*factors[:-1], Factor(minor.stride, minor.size * factors[-1].size))
    return (*factors, minor)


def pooled(factors: Iterable[Factor]) -> Factors:
    """The one way to write a set of factors: outermost first, with neighbours joined."""
    pool: Factors = ()
    for factor in sorted(factors, reverse=True):
        pool = extended(pool, factor)
    return pool


def without(pool: Factors, taken: Factor) -> Factors:
    """What is left of a pool, one of whose factors contains `taken`."""
    return tuple(
        rest
        for factor in pool
        for rest in (_around(factor, taken) if factor.contains(taken) else [factor])
        if rest.size > 1
    )


def unused(factors: Iterable[Factor], num_devices: int) -> Factors:
    """The factors along which devices hold the same data."""
    pool: Factors = (Factor(1, num_devices),) if num_devices > 1 else ()
    for factor in factors:
        pool = without(pool, factor)
    return pool


def digits(factors: Factors, num_devices: int) -> Ints:
    """Each position's digit along several factors together."""
    positions = np.arange(num_devices, dtype=np.int64)
    combined = np.zeros_like(positions)
    for stride, size in factors:
        combined = combined * size + positions // stride % size
    return combined


@lru_cache(maxsize=4096)
def groups_along(factors: Factors, devices: Devices) -> Groups:
    """The sets of devices that differ only along `factors`."""
    others = digits(unused(factors, len(devices)), len(devices))
    ordered = np.array(devices)[np.argsort(others, kind="stable")]
    return as_groups(ordered.reshape(-1, size_of(factors)))


def axis_factors(mesh: Mesh) -> dict[str, Factor]:
    """Each axis of a mesh as a factor of its list of devices."""
    strides = (math.prod(mesh.sizes[place + 1 :]) for place in range(len(mesh.sizes)))
    return dict(zip(mesh.names, map(Factor, strides, mesh.sizes), strict=True))


@lru_cache(maxsize=4096)
def to_factored(layout: Layout, devices: Devices) -> FactoredLayout | None:
    """A layout in factors of `devices`, or None if it follows no pattern in that order."""
    mesh = layout.mesh
    if sorted(mesh.devices) != sorted(devices):
        return None
    places = np.argsort(mesh.devices)[np.argsort(np.argsort(devices))]
    found = [_find_factors(mesh.positions(axes)[places]) for axes in (*layout.spec, layout.partial)]
    *dims, pending = [factors for factors in found if factors is not None] or [()]
    factored = FactoredLayout(tuple(dims), pooled(pending))
    edges = [edge for factor in sorted(factored.factors) for edge in (factor.stride, factor.end)]
    return factored if None not in found and _is_chain([*edges, len(mesh)]) else None


@lru_cache(maxsize=4096)
def to_layout(factored: FactoredLayout, *meshes: Mesh) -> Layout:
    """The layout on the first of `meshes`, which share a device order, whose axes it can divide.

    The parts of an axis `x` are named `x.0`, `x.1` and so on, major first.
    """
    devices = meshes[0].devices
    cuts = {edge for factor in factored.factors for edge in (factor.stride, factor.end)}
    for mesh in (*meshes, Mesh({"mesh": len(devices)}, devices)):
        axes = axis_factors(mesh)
        if _is_chain(sorted(cuts | {axis.end for axis in axes.values()})):
            break
    parts = dict(part for name, axis in axes.items() for part in _parts(name, axis, cuts))

    def names(factors: Factors) -> list[str]:
        return [
            n for f in factors for n, part in parts.items() if part.size > 1 and f.contains(part)
        ]

    divided = Mesh({name: part.size for name, part in parts.items()}, devices)
    return Layout(divided, map(names, factored.dims), names(factored.pending))


def _around(outer: Factor, inner: Factor) -> list[Factor]:
    above = Factor(inner.end, outer.end // inner.end)
    return [above, Factor(outer.stride, inner.stride // outer.stride)]


def _is_chain(strides: Sequence[int]) -> bool:
    return all(larger % smaller == 0 for smaller, larger in pairwise(strides))


def _parts(name: str, axis: Factor, cuts: set[int]) -> Iterator[tuple[str, Factor]]:
    inner = sorted((cut for cut in cuts if axis.stride < cut < axis.end), reverse=True)
    for number, (end, stride) in enumerate(pairwise([axis.end, *inner, axis.stride])):
        yield f"{name}.{number}" if inner else name, Factor(stride, end // stride)


def _find_factors(wanted: Ints) -> Factors | None:
    """The factors whose digits are `wanted`, found from the minor one up."""
    factors: Factors = ()
    while (weight := size_of(factors)) <= wanted.max():
        stride = int(np.argmax(wanted == weight))
        run = wanted[:: stride or len(wanted)]
        size = int(np.cumprod(run == weight * np.arange(len(run))).sum())
        if size < 2:
            return None
        factors = (Factor(stride, size), *factors)
    return factors if np.array_equal(digits(factors, len(wanted)), wanted) else None
