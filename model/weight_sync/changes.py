"""What happens to arrays, whatever they are called. Equal changes are planned once."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardplan.model.layouts.boxes import Shape, overlap, volume
from shardplan.model.layouts.layout import Layout
from shardplan.model.weight_sync.arrays import Output, Piece, Tiled, sent_dtype
from shardplan.model.weight_sync.scales import Scaling, scaling
from shardplan.model.weight_sync.tracing import Flow, flows

MAX_ARRAYS = 100_000


@dataclass(frozen=True)
class Change:
    """One array gets another layout, and perhaps another dtype."""

    shape: Shape
    dtype: str
    source: Layout
    target: Layout
    target_dtype: str

    @property
    def sources(self) -> tuple[Tiled, ...]:
        return (Tiled(self.shape, self.dtype, self.source),)

    @property
    def targets(self) -> tuple[Tiled, ...]:
        return (Tiled(self.shape, self.target_dtype, self.target),)

    @property
    def scalings(self) -> dict[int, Scaling]:
        return {}

    @cached_property
    def sent_dtype(self) -> str:
        return sent_dtype(self.dtype, self.target_dtype)

    @cached_property
    def kept(self) -> dict[int, list[Piece]]:
        """By device, the part of its target tile that it has from the start."""
        old, new = self.source.tiles(self.shape), self.target.tiles(self.shape)
        common = {device: overlap(old[device], new[device]) for device in new if device in old}
        return {d: [Piece(0, 0, box, self.sent_dtype)] for d, box in common.items() if volume(box)}


@dataclass(frozen=True)
class Recipe:
    """Some arrays are made from others. Without outputs, the sources are dropped."""

    sources: tuple[Tiled, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def targets(self) -> tuple[Tiled, ...]:
        """The weights of each output, and then the scales of each that is quantised."""
        scales = (output.scales for output in self.outputs if output.quantization)
        return (*(output.weights for output in self.outputs), *scales)

    @cached_property
    def scalings(self) -> dict[int, Scaling]:
        """By the number of each quantised output."""
        quantised = [number for number, output in enumerate(self.outputs) if output.quantization]
        return {
            number: scaling(self.outputs[number], self._weights[number], target)
            for target, number in enumerate(quantised, len(self.outputs))
        }

    @cached_property
    def flows(self) -> list[Flow]:
        """All pieces of weights and scales."""
        scales = (each.flows for each in self.scalings.values())
        return [flow for some in (*self._weights, *scales) for flow in some]

    @cached_property
    def kept(self) -> dict[int, list[Piece]]:
        """By device, the pieces of its target tiles that it can make by itself."""
        pieces = defaultdict(list)
        for piece, holders, users in self.flows:
            for device in (user for user in users if user in holders):
                pieces[device].append(piece)
        return dict(pieces)

    @cached_property
    def _weights(self) -> list[list[Flow]]:
        return flows(self.sources, self.outputs)


class Entry(NamedTuple):
    """An array that is neither transformed nor quantised."""

    name: str
    target_name: str
    change: Change

    @property
    def source_names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def target_names(self) -> tuple[str, ...]:
        return (self.target_name,)


class Bundle(NamedTuple):
    """Arrays that are made from one another, and so are allocated, sent and freed together."""

    source_names: tuple[str, ...]
    target_names: tuple[str, ...]
    change: Recipe

    @property
    def name(self) -> str:
        return (self.source_names or self.target_names)[0]


AnyEntry = Entry | Bundle
