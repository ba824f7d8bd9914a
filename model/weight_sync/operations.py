"""What a transform does to arrays, carried out on their patches rather than their values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from shardplan.model.errors import InputError, check_known
from shardplan.model.layouts.boxes import Shape, whole
from shardplan.model.weight_sync.patches import (
    NO_DIM,
    TARGET,
    Loop,
    Patch,
    clipped,
    folded,
    relaid,
    shifted,
    zeros,
)

Groups = Sequence[Sequence[str]]
"""One side of a pattern: for each dim, the names of its factors, major first."""


class Traced(NamedTuple):
    """An array, known by where each of its elements comes from."""

    shape: Shape
    dtype: str
    patches: Sequence[Patch]


@dataclass(frozen=True)
class Rearrange:
    """Splits, reorders, repeats and merges dims, as `einops.repeat` does."""

    before: Groups
    after: Groups
    sizes: Mapping[str, int]

    def __call__(self, array: Traced) -> Traced:
        sizes = self._all_sizes(array.shape)
        shape = tuple(math.prod(sizes[name] for name in group) for group in self.after)
        if not array.patches:
            return Traced(shape, array.dtype, [])
        patches = array.patches
        for dim, group in reversed(list(enumerate(self.before))):
            for name in reversed(group[1:]):
                patches = folded(patches, dim, sizes[name])
        places = {
            name: (dim, math.prod(sizes[inner] for inner in group[position + 1 :]))
            for dim, group in enumerate(self.after)
            for position, name in enumerate(group)
        }
        # An empty group is a dim of length 1, which adds nothing wherever it goes.
        old = [
            place for group in self.before for place in [places.pop(n) for n in group] or [(0, 0)]
        ]
        repeats = tuple(
            Loop(sizes[name], (NO_DIM, dim), (0, step))
            for name, (dim, step) in places.items()
            if sizes[name] > 1
        )
        moved = (relaid(patch, old, len(shape)) for patch in patches)
        return Traced(shape, array.dtype, [p._replace(loops=p.loops + repeats) for p in moved])

    def _all_sizes(self, shape: Shape) -> dict[str, int]:
        before, after = ([n for group in side for n in group] for side in (self.before, self.after))
        if len(self.before) != len(shape):
            raise InputError(
                f"the pattern has {len(self.before)} dims, but the shape is {list(shape)}"
            )
        if dropped := [name for name in before if name not in after]:
            raise InputError(f"the pattern drops the axis {dropped[0]!r}")
        check_known("axis", self.sizes, dict.fromkeys(after))
        sizes = dict(self.sizes)
        for group, length in zip(self.before, shape, strict=True):
            unknown = [name for name in group if name not in sizes]
            if len(unknown) > 1:
                raise InputError(f"`sizes` must give all but one of {', '.join(unknown)}")
            known = math.prod(sizes.get(name, 1) for name in group)
            sizes |= dict.fromkeys(unknown, length // known)
            if math.prod(sizes[name] for name in group) != length:
                raise InputError(
                    f"({' '.join(group)}) with the sizes {dict(self.sizes)} "
                    f"does not make the length {length}"
                )
        if new := [name for name in after if name not in sizes]:
            raise InputError(f"`sizes` must give the new axis {new[0]!r}")
        return sizes


@dataclass(frozen=True)
class Slice:
    """Keeps `start:stop` of a dim."""

    dim: int
    start: int
    stop: int

    def __call__(self, array: Traced) -> Traced:
        dim = _checked_dim(self.dim, array.shape)
        if not 0 <= self.start < self.stop <= array.shape[dim]:
            raise InputError(
                f"the slice {self.start}:{self.stop} is empty or outside dim {dim} "
                f"of the shape {list(array.shape)}"
            )
        patches = [
            shifted(part, dim, -self.start)
            for patch in array.patches
            for part in clipped(patch, TARGET, dim, self.start, self.stop)
        ]
        return Traced(_resized(array.shape, dim, self.stop - self.start), array.dtype, patches)


@dataclass(frozen=True)
class Pad:
    """Appends zeros to a dim, up to `length`."""

    dim: int
    length: int

    def __call__(self, array: Traced) -> Traced:
        dim = _checked_dim(self.dim, array.shape)
        if self.length < array.shape[dim]:
            raise InputError(
                f"a pad to {self.length} would shrink dim {dim} of the shape {list(array.shape)}"
            )
        added = list(whole(array.shape))
        added[dim] = array.shape[dim], self.length
        patches = [*array.patches, *zeros(tuple(added))]
        return Traced(_resized(array.shape, dim, self.length), array.dtype, patches)


@dataclass(frozen=True)
class Multiply:
    """Scales in float32, and rounds back to the array's dtype."""

    factor: float

    def __call__(self, array: Traced) -> Traced:
        patches = [patch._replace(factors=(*patch.factors, self.factor)) for patch in array.patches]
        return array._replace(patches=patches)


Operation = Rearrange | Slice | Pad | Multiply


def stacked(arrays: Mapping[Shape, Traced], counts: Shape) -> Traced:
    """One array with the leading dims `counts`, from the array at each place in them."""
    first, *others = arrays.values()
    if not counts:
        return first
    if odd := [other for other in others if other[:2] != first[:2]]:
        raise InputError(f"cannot stack {_described(first)} and {_described(odd[0])}")
    shape = (*counts, *first.shape)
    places = [(dim, 1) for dim in range(len(counts), len(shape))]
    patches = []
    for place in sorted(arrays):
        for patch in (relaid(patch, places, len(shape)) for patch in arrays[place].patches):
            source, target = patch.starts
            patches.append(patch._replace(starts=(source, place + target[len(counts) :])))
    return Traced(shape, first.dtype, patches)


def unstacked(array: Traced, leading: int) -> dict[Shape, Traced]:
    """The array at each place in the first `leading` dims."""
    if not leading:
        return {(): array}
    shape = array.shape[leading:]
    places = [(0, 0)] * leading + [(dim, 1) for dim in range(len(shape))]
    found: dict[Shape, list[Patch]] = {p: [] for p in product(*map(range, array.shape[:leading]))}
    patches = array.patches
    for dim in range(leading):
        patches = [
            part
            for patch in patches
            for position in range(*patch.span(TARGET, dim))
            for part in clipped(patch, TARGET, dim, position, position + 1)
        ]
    for patch in patches:
        found[patch.starts[TARGET][:leading]].append(relaid(patch, places, len(shape)))
    return {place: Traced(shape, array.dtype, patches) for place, patches in found.items()}


def concatenated(parts: Sequence[Traced], dim: int, shards: int) -> Traced:
    """The first of `shards` equal pieces of every part, then the second of each, and so on."""
    first = parts[0]
    dim, rank = _checked_dim(dim, first.shape), len(first.shape)
    for part in parts:
        alike = len(part.shape) == rank and part.dtype == first.dtype
        if not alike or _resized(part.shape, dim, 0) != _resized(first.shape, dim, 0):
            raise InputError(
                f"cannot join {_described(first)} and {_described(part)} along dim {dim}"
            )
        if part.shape[dim] % shards:
            raise InputError(f"{shards} shards do not divide dim {dim} of {_described(part)}")
    length = sum(part.shape[dim] for part in parts)
    places = [(old, 1) for old in range(rank)]
    places.insert(dim, (dim, length // shards))
    patches, offset = list[Patch](), 0
    for part in parts:
        width = part.shape[dim] // shards
        spread = (relaid(patch, places, rank) for patch in folded(part.patches, dim, width))
        patches += [shifted(patch, dim, offset) for patch in spread]
        offset += width
    return Traced(_resized(first.shape, dim, length), first.dtype, patches)


def _checked_dim(dim: int, shape: Shape) -> int:
    if not -len(shape) <= dim < len(shape):
        raise InputError(f"the shape {list(shape)} has no dim {dim}")
    return dim % len(shape)


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _described(array: Traced) -> str:
    return f"{array.dtype}{list(array.shape)}"
