"""The arithmetic of a weight sync on numpy arrays: multiplying, casting, quantising and landing."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.layouts.boxes import Box, Shape, extent, index, whole
from shardplan.model.weight_sync.arrays import SCALE_DTYPE, Output
from shardplan.model.weight_sync.changes import Change, Recipe
from shardplan.model.weight_sync.patches import NO_DIM, PADDING, SOURCE, TARGET, Patch
from shardplan.model.weight_sync.scales import Spans
from shardplan.runtime.reductions import Array


class BlockTable:
    """A float32 figure for every combination of some spans of blocks along each dim."""

    def __init__(self, output: Output, spans: Sequence[Spans], figures: Array) -> None:
        self._block, self.figures = output.block, figures
        self._blocks = [np.r_[tuple(slice(*span) for span in along)] for along in spans]

    def view(self, box: Box) -> Array:
        """The figures of a box of blocks."""
        firsts = (int(np.searchsorted(b, a)) for b, (a, _) in zip(self._blocks, box, strict=True))
        return self.figures[
            index(tuple((a, a + n) for a, n in zip(firsts, extent(box), strict=True)))
        ]

    def at(self, patch: Patch) -> Array:
        """The figure for each element of a patch, indexed by its loops in the source's order."""
        return np.asarray(self.figures.reshape(-1)[self._places(patch)])

    def include(self, patch: Patch, values: Array) -> None:
        """Raises the maxima to the magnitudes of a box that a patch without repeats lands."""
        magnitudes = np.abs(values.astype(np.float32)).ravel()
        with np.errstate(invalid="ignore"):
            np.maximum.at(self.figures.reshape(-1), self._places(patch).ravel(), magnitudes)

    def _places(self, patch: Patch) -> Ints:
        loops = patch.in_source_order().loops
        turns = np.indices([loop.turns for loop in loops], sparse=True)
        places = np.zeros((), dtype=np.int64)
        for dim, blocks in enumerate(self._blocks):
            along = (
                t * loop.steps[TARGET]
                for t, loop in zip(turns, loops, strict=True)
                if loop.dims[TARGET] == dim
            )
            positions = sum(along, patch.starts[TARGET][dim])
            places = places * len(blocks) + np.searchsorted(blocks, positions // self._block[dim])
        return places


def multiplied(values: Array, factors: Sequence[float]) -> Array:
    """The values after each factor, which is applied in float32 and rounded back."""
    for factor in factors:
        values = np.asarray(values.astype(np.float32) * np.float32(factor)).astype(values.dtype)
    return values


def scales_of(maxima: Array, dtype: str) -> Array:
    """The scales that map these magnitudes to the dtype's largest value, or 1 in place of 0."""
    scales = maxima / _top(dtype)
    return np.where(scales == 0, np.float32(1), scales)


def quantized(values: Array, scales: Array, dtype: str) -> Array:
    """The values over their scales, rounded to the nearest of `dtype` and to even on a tie."""
    ratios = np.clip(values.astype(np.float32) / scales, -_top(dtype), _top(dtype))
    return np.asarray(np.rint(ratios) if dtype == "int8" else ratios).astype(dtype)


def padding(output: Output, patch: Patch) -> Array:
    """A patch's zero after the cast. A negative factor makes it -0."""
    return multiplied(np.zeros((), output.dtype), patch.factors).astype(output.cast)


def landing(tile: Array, box: Box, patch: Patch) -> Array:
    """A view of where a patch lands in the tile that holds `box`, by loop in the source's order."""
    loops = patch.in_source_order().loops
    starts = zip(patch.starts[TARGET], box, tile.strides, strict=True)
    return np.ndarray(
        [loop.turns for loop in loops],
        tile.dtype,
        tile.reshape(-1).view(np.uint8),
        offset=sum((start - origin) * stride for start, (origin, _), stride in starts),
        strides=[loop.steps[TARGET] * tile.strides[loop.dims[TARGET]] for loop in loops],
    )


def read_shape(patch: Patch) -> Shape:
    """The shape of a patch's `landing` without its repeats, which lead."""
    loops = patch.in_source_order().loops
    return tuple(loop.turns for loop in loops if loop.dims[SOURCE] != NO_DIM)


def whole_targets(change: Change | Recipe, sources: Sequence[Array]) -> list[Array]:
    """The targets as one device would make them from whole arrays, to compare a run with."""
    if isinstance(change, Change):
        return [sources[0].astype(change.target_dtype)]
    weights, scales = [], []
    for output in change.outputs:
        array = _assembled(output, sources)
        if output.quantization:
            maxima, dtype = np.abs(array.astype(SCALE_DTYPE)), output.quantization.dtype
            for dim, (size, width) in enumerate(zip(output.shape, output.block, strict=True)):
                maxima = np.maximum.reduceat(maxima, np.arange(0, size, width), dim)
            scales.append(scales_of(maxima, dtype))
            blocks = map(np.floor_divide, np.indices(output.shape, sparse=True), output.block)
            array = quantized(array, scales[-1][tuple(blocks)], dtype)
        weights.append(array)
    return weights + scales


def _assembled(output: Output, sources: Sequence[Array]) -> Array:
    array = np.empty(output.shape, output.cast)
    for patch in output.patches:
        view = landing(array, whole(output.shape), patch)
        if patch.source == PADDING:
            view[...] = padding(output, patch)
            continue
        positions = [np.asarray(start) for start in patch.starts[SOURCE]]
        turns: Sequence[Ints] = np.indices(view.shape, sparse=True)
        for turn, (_, dims, steps) in zip(turns, patch.in_source_order().loops, strict=True):
            if dims[SOURCE] != NO_DIM:
                positions[dims[SOURCE]] = positions[dims[SOURCE]] + turn * steps[SOURCE]
        view[...] = multiplied(np.asarray(sources[patch.source][tuple(positions)]), patch.factors)
    return array


def _top(dtype: str) -> np.float32:
    return np.float32(127 if dtype == "int8" else ml_dtypes.finfo(dtype).max)
