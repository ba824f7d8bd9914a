"""Strided index maps from a source array into an array that is made from it.

They are the linear memory access descriptors of Paek, Hoeflinger and Padua (1998), with one stride
on each side. A patch is a nest of loops, and each loop steps along one dim of the source and one of
the target. Reshaping or slicing a patch gives a few patches, so no element is ever visited.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Box, Shape

SOURCE, TARGET = 0, 1
"""The two sides of a patch, which index its pairs."""
PADDING = -1
"""The source of a patch of zeros."""
NO_DIM = -1
"""The source dim of a loop that repeats."""
MAX_PATCHES = 250_000


class Loop(NamedTuple):
    """`turns` positions, `steps` apart along `dims`. A step clears all smaller loops of its dim."""

    turns: int
    dims: tuple[int, int]
    steps: tuple[int, int]


class Patch(NamedTuple):
    """Elements of the array numbered `source`, times each of `factors`, and where they land.

    `starts` has the first element's index on both sides. Every loop has at least two turns.
    """

    source: int
    starts: tuple[Shape, Shape]
    loops: tuple[Loop, ...]
    factors: tuple[float, ...] = ()

    def span(self, side: int, dim: int) -> tuple[int, int]:
        """The first index along a dim, and one past the last."""
        start = last = self.starts[side][dim]
        for turns, dims, steps in self.loops:
            if dims[side] == dim:
                last += (turns - 1) * steps[side]
        return start, last + 1

    def hull(self, side: int) -> Box:
        """The smallest box around the elements."""
        return tuple([self.span(side, dim) for dim in range(len(self.starts[side]))])

    def along(self, side: int, dim: int) -> list[int]:
        """The numbers of the loops along a dim, innermost first."""
        numbers = [number for number, loop in enumerate(self.loops) if loop.dims[side] == dim]
        return sorted(numbers, key=lambda number: self.loops[number].steps[side])

    def narrowed(self, number: int, first: int, stop: int) -> "Patch":
        """The patch with only some turns of one loop."""
        _, dims, steps = self.loops[number]
        source, target = map(list, self.starts)
        if dims[SOURCE] != NO_DIM:
            source[dims[SOURCE]] += first * steps[SOURCE]
        target[dims[TARGET]] += first * steps[TARGET]
        kept = (Loop(stop - first, dims, steps),) if stop - first > 1 else ()
        loops = self.loops[:number] + kept + self.loops[number + 1 :]
        return Patch(self.source, (tuple(source), tuple(target)), loops, self.factors)

    def in_source_order(self) -> "Patch":
        """The same patch with its repeats outermost, and then the source's row-major order."""
        loops = sorted(self.loops, key=lambda loop: (loop.dims[SOURCE], -loop.steps[SOURCE]))
        return Patch(self.source, self.starts, tuple(loops), self.factors)


def check_count(count: int) -> None:
    """Refuses a transform that needs too many patches or boxes."""
    if count > MAX_PATCHES:
        raise InputError(f"the transform scatters an array into over {MAX_PATCHES:,} pieces")


def identity(source: int, shape: Shape) -> list[Patch]:
    """The patches of an unchanged array: one, or none if it is empty."""
    loops = tuple(Loop(size, (dim, dim), (1, 1)) for dim, size in enumerate(shape) if size > 1)
    return [Patch(source, ((0,) * len(shape),) * 2, loops)] if all(shape) else []


def zeros(box: Box) -> list[Patch]:
    """The patches that pad a box of the target: one, or none if it is empty."""
    sizes = [stop - start for start, stop in box]
    loops = tuple(Loop(size, (NO_DIM, dim), (0, 1)) for dim, size in enumerate(sizes) if size > 1)
    return [Patch(PADDING, ((), tuple(start for start, _ in box)), loops)] if all(sizes) else []


def clipped(patch: Patch, side: int, dim: int, start: int, stop: int) -> list[Patch]:
    """The patches that hold the elements whose index along a dim is in `start:stop`."""
    low, high = patch.span(side, dim)
    if start <= low and high <= stop:
        return [patch]
    if high <= start or stop <= low or stop <= start:
        return []
    outer = patch.along(side, dim)[-1]
    turns, step = patch.loops[outer].turns, patch.loops[outer].steps[side]
    width = high - low - (turns - 1) * step
    touched = range(max((start - low - width) // step + 1, 0), min(-((low - stop) // step), turns))
    inside = range(max(-((low - start) // step), 0), min((stop - low - width) // step + 1, turns))
    parts = [patch.narrowed(outer, inside.start, inside.stop)] if inside else []
    for turn in sorted({*touched[:1], *touched[-1:]}):
        if turn not in inside:
            parts += clipped(patch.narrowed(outer, turn, turn + 1), side, dim, start, stop)
    return parts


def within(patches: Sequence[Patch], side: int, box: Box) -> list[Patch]:
    """The patches that hold the elements inside a box."""
    parts = list(patches)
    for dim, (start, stop) in enumerate(box):
        parts = [part for patch in parts for part in clipped(patch, side, dim, start, stop)]
    return parts


def shifted(patch: Patch, dim: int, distance: int) -> Patch:
    """The patch moved along a dim of the target."""
    source, target = patch.starts
    moved = (*target[:dim], target[dim] + distance, *target[dim + 1 :])
    return Patch(patch.source, (source, moved), patch.loops, patch.factors)


def relaid(patch: Patch, places: Sequence[tuple[int, int]], rank: int) -> Patch:
    """The patch in a target of `rank` dims. `places` has each old dim's new dim and its step.

    A step of 0 drops a dim along which the patch has no loop.
    """
    start = [0] * rank
    for position, (dim, step) in zip(patch.starts[TARGET], places, strict=True):
        if step:
            start[dim] += position * step
    loops = []
    for turns, (source_dim, old), (source_step, step) in patch.loops:
        dim, scale = places[old]
        loops.append(Loop(turns, (source_dim, dim), (source_step, step * scale)))
    return Patch(patch.source, (patch.starts[SOURCE], tuple(start)), tuple(loops), patch.factors)


def folded(patches: Sequence[Patch], dim: int, width: int) -> list[Patch]:
    """The patches after a dim of the target is reshaped to two: rows, and `width` columns."""
    done, waiting = list[Patch](), list(reversed(patches))
    while waiting:
        check_count(len(done) + len(waiting))
        patch = waiting.pop()
        loops = patch.loops
        across = [n for n in patch.along(TARGET, dim) if loops[n].steps[TARGET] % width]
        last_column = patch.starts[TARGET][dim] % width
        last_column += sum((loops[n].turns - 1) * loops[n].steps[TARGET] for n in across)
        if last_column < width:
            done.append(_as_rows(patch, dim, width))
        else:
            waiting += _wrapped(patch, across[-1], last_column, width)
    return done


def _wrapped(patch: Patch, number: int, last_column: int, width: int) -> list[Patch]:
    """Takes apart a loop that runs past the end of a row."""
    turns, dims, steps = patch.loops[number]
    step = steps[TARGET]
    period = width // math.gcd(width, step)
    if turns % period == 0 and turns > period:
        rows = Loop(turns // period, dims, (steps[SOURCE] * period, step * period))
        loops = (*patch.loops[:number], rows, Loop(period, dims, steps), *patch.loops[number + 1 :])
        return [patch._replace(loops=loops)]
    if turns > period:
        cut = turns - turns % period
    else:
        check_count(min(turns, last_column // width))
        cut = max(turns + (width - 1 - last_column) // step, 1)
    return [patch.narrowed(number, cut, turns), patch.narrowed(number, 0, cut)]


def _as_rows(patch: Patch, dim: int, width: int) -> Patch:
    source, target = patch.starts
    loops = []
    for turns, (source_dim, old), (source_step, step) in patch.loops:
        if old == dim and step % width == 0:
            loops.append(Loop(turns, (source_dim, dim), (source_step, step // width)))
        else:
            loops.append(Loop(turns, (source_dim, old + (old >= dim)), (source_step, step)))
    start = (*target[:dim], *divmod(target[dim], width), *target[dim + 1 :])
    return Patch(patch.source, (source, start), tuple(loops), patch.factors)


def unrolled(patch: Patch, numbers: Sequence[int]) -> Iterator[Patch]:
    """A patch for each turn of these loops."""
    numbers = sorted(numbers, reverse=True)
    check_count(math.prod(patch.loops[number].turns for number in numbers))
    for turns in product(*(range(patch.loops[number].turns) for number in numbers)):
        part = patch
        for number, turn in zip(numbers, turns, strict=True):
            part = part.narrowed(number, turn, turn + 1)
        yield part


def skipping(patch: Patch, side: int, dim: int, gap: int = 1) -> list[int]:
    """The loops to unroll so that no `gap` indices in a row are skipped along a dim."""
    numbers, width = patch.along(side, dim), 1
    for position, number in enumerate(numbers):
        turns, _, steps = patch.loops[number]
        if steps[side] - width >= gap:
            return numbers[position:]
        width += (turns - 1) * steps[side]
    return []


def fits(patch: Patch, source: Shape, target: Shape) -> bool:
    """Whether a patch from a file is well formed, and lies within arrays of these shapes."""
    for side, shape in enumerate((source, target)):
        dims = range(NO_DIM if side == SOURCE else 0, len(shape))
        if len(patch.starts[side]) != len(shape):
            return False
        if any(loop.turns < 2 or loop.dims[side] not in dims for loop in patch.loops):
            return False
        for dim, size in enumerate(shape):
            width = 1
            for turns, _, steps in (patch.loops[number] for number in patch.along(side, dim)):
                if steps[side] < width:
                    return False
                width += (turns - 1) * steps[side]
            if not 0 <= patch.starts[side][dim] <= size - width:
                return False
    return True
