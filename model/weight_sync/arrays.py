"""The arrays at the two ends of a weight sync, and the pieces that go from one to the other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Box, Shape, halves, volume
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.tiled_arrays import item_bytes
from shardplan.model.weight_sync.patches import PADDING, SOURCE, Patch, fits, within

SCALE_DTYPE = "float32"
QUANTIZED_DTYPES = ("int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
SCALES, MAXIMA = -1, -2
"""The sources of pieces that hold a figure for each block, rather than weights."""

Devices = tuple[int, ...]


class Tiled(NamedTuple):
    """An array on devices."""

    shape: Shape
    dtype: str
    layout: Layout


class Quantization(NamedTuple):
    """The dtype of the quantised values, and the shape of a block that shares one scale."""

    dtype: str
    block: Shape


class Output(NamedTuple):
    """An array that `patches` make in `dtype`, which is then cast and perhaps quantised."""

    shape: Shape
    dtype: str
    layout: Layout
    patches: tuple[Patch, ...]
    cast: str
    quantization: Quantization | None

    @property
    def weights(self) -> Tiled:
        return Tiled(
            self.shape, self.quantization[0] if self.quantization else self.cast, self.layout
        )

    @property
    def sent_dtype(self) -> str:
        return self.quantization.dtype if self.quantization else sent_dtype(self.dtype, self.cast)

    @property
    def block(self) -> Shape:
        return self.quantization.block if self.quantization else self.shape

    @property
    def scales(self) -> Tiled:
        """One for each block. They are split as the weights are, except along a single block."""
        shape = tuple(-(-size // width) for size, width in zip(self.shape, self.block, strict=True))
        layout = self.layout.with_rank(len(shape))
        spec = [axes if count > 1 else () for axes, count in zip(layout.spec, shape, strict=True)]
        return Tiled(shape, SCALE_DTYPE, Layout(layout.mesh, spec, nested=layout.nested))

    def check_patches(self, sources: Sequence[Tiled]) -> None:
        """Raises `InputError` for patches that cannot make the array, as in an edited file."""
        item_bytes(self.dtype)
        for patch in self.patches:
            if not PADDING <= patch.source < len(sources):
                raise InputError(f"a patch reads the unknown source {patch.source}")
            shape = () if patch.source == PADDING else sources[patch.source].shape
            if not fits(patch, shape, self.shape):
                raise InputError("a patch does not fit its source or its target")
        filled = sum(math.prod(loop.turns for loop in patch.loops) for patch in self.patches)
        if filled != math.prod(self.shape):
            raise InputError(f"its patches have {filled:,} elements, not {math.prod(self.shape):,}")

    def check_blocks(self) -> None:
        """Raises `InputError` unless each tile holds whole blocks, along dims with several."""
        if self.quantization is None:
            return
        dtype, block = self.quantization
        if dtype not in QUANTIZED_DTYPES:
            raise InputError(f"cannot quantize to {dtype}, only to {', '.join(QUANTIZED_DTYPES)}")
        if len(block) != len(self.shape) or min(block, default=1) < 1:
            raise InputError(f"the block needs a size for each dim of the shape {list(self.shape)}")
        for dim, (size, width) in enumerate(zip(self.shape, block, strict=True)):
            edges = self.layout.spans(self.shape)[:, dim].ravel()
            cuts = edges[(edges % min(width, size or 1) != 0) & (edges != size)]
            if width < size and cuts.size:
                raise InputError(
                    f"a target tile cuts a block: one ends at {cuts[0]} in dim {dim}, "
                    f"where blocks are {width} long"
                )


class Piece(NamedTuple):
    """A box of the array numbered `source`, sent as `dtype`, for the array numbered `target`.

    `patches` say where its parts land in the target. Without any, it lands in the same box.
    """

    source: int
    target: int
    box: Box
    dtype: str
    patches: tuple[Patch, ...] = ()

    @property
    def size(self) -> int:
        """Its bytes."""
        return item_bytes(self.dtype) * volume(self.box)

    def share(self, part: int, parts: int) -> list["Piece"]:
        """The pieces that carry one of the `halves` of the box. There may be none."""
        if parts == 1 or not self.box:
            return [self] if part == 0 else []
        box = halves(self.box, parts)[part]
        if not volume(box):
            return []
        return [self._replace(box=box, patches=tuple(within(self.patches, SOURCE, box)))]


def sent_dtype(dtype: str, cast: str) -> str:
    """The dtype on the links: a cast happens before sending, unless it widens and loses nothing."""
    widens = item_bytes(dtype) < item_bytes(cast)
    return dtype if widens and np.can_cast(dtype, cast) else cast
