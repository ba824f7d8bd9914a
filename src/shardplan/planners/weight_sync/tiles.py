"""One rank's tiles during a weight sync, and how pieces are read from them and written to them."""

import numpy as np

from shardplan.model.layouts.boxes import Box, extent, index, volume
from shardplan.model.weight_sync.arrays import MAXIMA, SCALE_DTYPE, SCALES, Output, Piece, Tiled
from shardplan.model.weight_sync.changes import AnyEntry, Bundle
from shardplan.model.weight_sync.patches import PADDING, SOURCE, TARGET, within
from shardplan.planners.weight_sync import values
from shardplan.planners.weight_sync.values import BlockTable
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.reductions import Array

Tiles = dict[str, Array]


class RankTiles:
    """Tiles by name. Multiplying, casting and quantising a piece count as in place."""

    def __init__(self, world: Communicator, sources: Tiles) -> None:
        self._world, self.sources = world, sources
        self.targets: Tiles = {}
        self._maxima: dict[str, tuple[BlockTable, str]] = {}
        """By the name of the scales, with the quantised dtype."""
        for tile in sources.values():
            world.hold(tile)

    def allocate(self, entry: AnyEntry) -> None:
        """Makes the target tiles that do not exist yet. Scales start as 1, which padding keeps."""
        scales = {scaling.target for scaling in entry.change.scalings.values()}
        for number, (name, array) in enumerate(
            zip(entry.target_names, entry.change.targets, strict=True)
        ):
            if name not in self.targets and (box := self._box(array)) is not None:
                make = np.ones if number in scales else np.empty
                self.targets[name] = self._world.hold(make(extent(box), array.dtype))

    def find_maxima(self, entry: AnyEntry, shared: bool) -> None:
        """Fills the tables of the outputs that have blocks in several tiles, or of the others."""
        rank = self._world.rank
        for number, scaling in entry.change.scalings.items():
            if bool(scaling.exchange) == shared and rank in scaling.tables:
                output = _output(entry, number)
                maxima = self._world.hold(np.zeros(scaling.table_shape(rank), SCALE_DTYPE))
                table = BlockTable(output, scaling.tables[rank], maxima)
                for piece in (flow.piece for flow in scaling.weights if rank in flow.holders):
                    table.include(
                        piece.patches[0], self._multiplied(entry, piece).astype(output.cast)
                    )
                self._maxima[entry.target_names[scaling.target]] = table, output.sent_dtype

    def release(self, entry: AnyEntry, donate: bool) -> None:
        """Frees what only served to send an entry."""
        for name in entry.target_names:
            self._maxima.pop(name, None)
        for name in entry.source_names if donate else ():
            self.sources.pop(name, None)

    def read(self, entry: AnyEntry, piece: Piece) -> Array:
        """A piece from its holder. Assigning it to an array of the piece's dtype does the cast."""
        if piece.source in (SCALES, MAXIMA):
            table, dtype = self._maxima[entry.target_names[piece.target]]
            maxima = table.view(piece.box)
            return maxima if piece.source == MAXIMA else values.scales_of(maxima, dtype)
        weights = self._multiplied(entry, piece)
        if (scaling := entry.change.scalings.get(piece.target)) is None:
            return weights
        table, dtype = self._maxima[entry.target_names[scaling.target]]
        weights = weights.astype(_output(entry, piece.target).cast)
        result = np.empty(weights.shape, dtype)
        for patch in piece.patches:
            part = index(patch.hull(SOURCE), piece.box)
            scales = values.scales_of(table.at(patch), dtype).reshape(weights[part].shape)
            result[part] = values.quantized(weights[part], scales, dtype)
        return result

    def read_back(self, entry: AnyEntry, piece: Piece) -> Array:
        """A piece from where it has landed, for a relay to pass on."""
        tile, box = self._target(entry, piece.target)
        if not piece.patches:
            return tile[index(piece.box, box)]
        result = np.empty(extent(piece.box), tile.dtype)
        for patch in piece.patches:
            copies = values.landing(tile, box, patch)
            first = copies[(0,) * (copies.ndim - len(values.read_shape(patch))) + (...,)]
            hull = patch.hull(SOURCE)
            result[index(hull, piece.box)] = first.reshape(extent(hull))
        return result

    def write(self, entry: AnyEntry, piece: Piece, data: Array) -> None:
        """Lands a piece, or merges it if it holds maxima."""
        if piece.source == MAXIMA:
            table, _ = self._maxima[entry.target_names[piece.target]]
            np.maximum(table.view(piece.box), data, out=table.view(piece.box))
            return
        tile, box = self._target(entry, piece.target)
        if not piece.patches:
            tile[index(piece.box, box)] = data
        for patch in piece.patches:
            part = data[index(patch.hull(SOURCE), piece.box)]
            values.landing(tile, box, patch)[...] = part.reshape(values.read_shape(patch))

    def pad(self, bundle: Bundle) -> None:
        """Writes the zeros. It comes last, since a scale of NaN turns those in its block to NaN."""
        for number, output in enumerate(bundle.change.outputs):
            pads = [patch for patch in output.patches if patch.source == PADDING]
            if not pads or (box := self._box(output.weights)) is None or not volume(box):
                continue
            for patch in within(pads, TARGET, box):
                zero = values.padding(output, patch)
                if scaling := bundle.change.scalings.get(number):
                    scales, blocks = self._target(bundle, scaling.target)
                    table = BlockTable(output, [[span] for span in blocks], scales)
                    zero = values.quantized(zero, table.at(patch), output.sent_dtype)
                values.landing(*self._target(bundle, number), patch)[...] = zero

    def _multiplied(self, entry: AnyEntry, piece: Piece) -> Array:
        tile = self.sources[entry.source_names[piece.source]]
        view = tile[index(piece.box, self._box(entry.change.sources[piece.source]))]
        return values.multiplied(view, piece.patches[0].factors if piece.patches else ())

    def _target(self, entry: AnyEntry, number: int) -> tuple[Array, Box]:
        return self.targets[entry.target_names[number]], self._box(
            entry.change.targets[number]
        ) or ()

    def _box(self, array: Tiled) -> Box | None:
        return array.layout.tiles(array.shape).get(self._world.rank)


def _output(entry: AnyEntry, number: int) -> Output:
    assert isinstance(entry, Bundle)
    return entry.change.outputs[number]
