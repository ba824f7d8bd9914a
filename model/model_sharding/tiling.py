"""The even layouts that the tensors of a sharded model take, in a form that is quick to compare."""

import math
from dataclasses import replace
from functools import cache
from itertools import product

from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.operators.graph import Value

WHOLE, PARTIAL = -1, -2

Tiling = tuple[int, ...]
"""For each mesh axis, the dim that it splits, or WHOLE, or PARTIAL for a sum that is pending.

Where two axes split one dim, the first is major.
"""


def replicated(mesh: Mesh) -> Tiling:
    """The tiling in which every device holds the whole tensor."""
    return (WHOLE,) * len(mesh.sizes)


def tilings(value: Value, mesh: Mesh) -> list[Tiling]:
    """Every way to hold a tensor in equal tiles, starting with replication."""
    candidates = product(range(WHOLE, len(value.shape)), repeat=len(mesh.sizes))
    return [tiling for tiling in candidates if divides(tiling, value, mesh)]


def divides(tiling: Tiling, value: Value, mesh: Mesh) -> bool:
    """Whether the tiles are equal, not empty, made of whole bytes, and whole in what varies."""
    if len(mesh) == 1 or value.bits < 8 or not value.divisible:
        return tiling == replicated(mesh)
    if value.varying and any(map(value.varies, tiling)):
        return False
    sizes = ((value.shape[dim], count(tiling, dim, mesh)) for dim in tiling if dim >= 0)
    return all(size > 0 and size % parts == 0 for size, parts in sizes)


def count(tiling: Tiling, dim: int, mesh: Mesh) -> int:
    """The number of tiles along a dim, or the number of addends for PARTIAL."""
    return math.prod(
        size for size, split_dim in zip(mesh.sizes, tiling, strict=True) if split_dim == dim
    )


def tile_of(value: Value, tiling: Tiling, mesh: Mesh) -> Value:
    """What one device holds. Unless it is the whole tensor, its name includes the layout."""
    if tiling == replicated(mesh):
        return value
    layout = to_layout(tiling, len(value.shape), mesh)
    shape = tuple(size // parts for size, parts in zip(value.shape, layout.counts, strict=True))
    return replace(value, name=f"{value.name}@{layout}", shape=shape)


def tile_bytes(tiling: Tiling, value: Value, mesh: Mesh) -> int:
    """The bytes of a tensor that each device holds."""
    sizes = (size for size, dim in zip(mesh.sizes, tiling, strict=True) if dim >= 0)
    return value.num_bytes // math.prod(sizes)


@cache
def serves(held: Tiling, read: Tiling) -> bool:
    """Whether every device finds the tile that it reads inside the tile that it holds."""
    return all(
        have == wanted or (have == WHOLE and wanted >= 0 and wanted not in held[axis:])
        for axis, (have, wanted) in enumerate(zip(held, read, strict=True))
    )


def can_become(source: Tiling, target: Tiling) -> bool:
    """Any tiling can be reached, but nothing turns a tensor into a partial sum."""
    return all(
        before == PARTIAL for before, dim in zip(source, target, strict=True) if dim == PARTIAL
    )


@cache
def serving_all(reads: tuple[Tiling, ...]) -> Tiling:
    """The tiling with the smallest tiles that serves each of `reads`."""
    candidates = product(*((dim, WHOLE) for dim in reads[0]))
    return next(held for held in candidates if all(serves(held, read) for read in reads))


def summed(tiling: Tiling) -> Tiling:
    """The tiling after an all-reduce of its pending sums."""
    return tuple(WHOLE if dim == PARTIAL else dim for dim in tiling)


@cache
def to_layout(tiling: Tiling, rank: int, mesh: Mesh) -> Layout:
    """The tiling of a tensor with `rank` dims as a layout, which resharding works with."""

    def axes(dim: int) -> tuple[str, ...]:
        return tuple(
            name for name, split_dim in zip(mesh.names, tiling, strict=True) if split_dim == dim
        )

    return Layout(mesh, map(axes, range(rank)), axes(PARTIAL))
