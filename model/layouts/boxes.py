"""Rectangular parts of an array."""

import math
from functools import lru_cache
from types import EllipsisType

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""`(start, stop)` in each dim of the whole array."""


def whole(shape: Shape) -> Box:
    """The box that covers an array of this shape."""
    return tuple((0, size) for size in shape)


def extent(box: Box) -> Shape:
    """The shape of the data in a box."""
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    """The number of elements in a box."""
    return math.prod(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box:
    """The common part, whose volume is zero if there is none."""
    spans = ((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return tuple((start, max(start, stop)) for start, stop in spans)


def index(box: Box, within: Box | None = None) -> tuple[slice | EllipsisType, ...]:
    """Selects a view of `box` from the array that holds `within`, by default the whole array."""
    origins = [start for start, _ in within] if within else [0] * len(box)
    slices = (
        slice(start - origin, stop - origin) if stop > start else slice(0, 0)
        for (start, stop), origin in zip(box, origins, strict=True)
    )
    return (*slices, ...)


@lru_cache(maxsize=4096)
def halves(box: Box, count: int) -> tuple[Box, ...]:
    """`count` parts, a power of two, from halving the longest dim. Some may be empty."""
    if count == 1 or not box:
        return (box,)
    sizes = extent(box)
    dim = sizes.index(max(sizes))
    start, stop = box[dim]
    middle = (start + stop + 1) // 2
    sides = ((*box[:dim], span, *box[dim + 1 :]) for span in ((start, middle), (middle, stop)))
    return tuple(part for side in sides for part in halves(side, count // 2))
