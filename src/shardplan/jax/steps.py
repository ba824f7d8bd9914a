"""Reshard steps as the collectives of one `shard_map`.

Every collective runs over all axes of the source's mesh, with the plan's groups as
`axis_index_groups`, so a step on part of an axis needs no mesh of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan.model.arrays import Ints
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.pieces import missing_pieces
from shardplan.model.reshard.steps import Step, StepKind, Steps, block_shape, with_inputs


def obstacle(shape: Shape, source: Layout, steps: Steps) -> str | None:
    """Why these steps cannot run in one `shard_map`, or None if they can."""
    for layout in (source, *(step.layout for step in steps)):
        if set(layout.mesh.devices) != set(source.mesh.devices):
            return "its layouts have different device lists"
        if any(size % count for size, count in zip(shape, layout.counts, strict=False)):
            return f"the layout {layout} has uneven tiles for the shape {list(shape)}"
    if any(step.kind is StepKind.SEND for step in steps):
        return "it has a send, which is no collective; plan with collectives_only=True"
    return None


def run_steps(shape: Shape, source: Layout, steps: Steps, axes: Any, tile: jax.Array) -> jax.Array:
    """A device's tile after the steps. `axes` together count through the source's devices."""
    if not tile.size:
        return jnp.zeros((steps[-1].layout if steps else source).tile_shape(shape), tile.dtype)
    for before, step in with_inputs(source, steps):
        lowering = _Lowering(shape, source.mesh.devices, axes, before, step)
        if step.kind.reduces:
            tile = lowering.reduce(tile)
        elif step.kind is StepKind.SLICE:
            tile = lowering.slice(tile)
        else:
            tile = _as_bits(lowering.move, tile)
    return tile


def _as_bits(move: Any, tile: jax.Array) -> jax.Array:
    """Moves narrow floats as integers, since XLA on CPUs would widen them to float32."""
    if not jnp.issubdtype(tile.dtype, jnp.floating) or tile.dtype.itemsize >= 4:
        return jnp.asarray(move(tile))

    @jax.custom_jvp
    def moved(values: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
        return lax.bitcast_convert_type(move(bits), values.dtype)

    # A bitcast would make every gradient zero.
    moved.defjvp(lambda values, tangents: (moved(*values), move(*tangents)))
    return moved(tile)


class _Lowering:
    """One step. Devices are known by their place in the source's mesh."""

    def __init__(
        self, shape: Shape, devices: tuple[int, ...], axes: Any, before: Layout, step: Step
    ) -> None:
        self._shape, self._axes, self._before, self._step = shape, axes, before, step
        self._places = {device: place for place, device in enumerate(devices)}
        self._old, self._new = (
            np.array([[start for start, _ in tiles[device]] for device in devices], dtype=np.int64)
            for tiles in (before.tiles(shape), step.layout.tiles(shape))
        )
        self._block = block_shape(shape, before, step.layout)
        self._old_grid, self._new_grid = (
            tuple(n // width for n, width in zip(end.tile_shape(shape), self._block, strict=True))
            for end in (before, step.layout)
        )

    def slice(self, tile: jax.Array) -> jax.Array:
        starts = [self._mine(column) for column in (self._new - self._old).T]
        return lax.dynamic_slice(tile, starts, self._block, allow_negative_indices=False)

    def reduce(self, tile: jax.Array) -> jax.Array:
        groups = self._groups(self._new).tolist()
        if self._step.kind is StepKind.ALL_REDUCE:
            total = lax.psum(tile, self._axes, axis_index_groups=groups)
        else:
            total = lax.psum_scatter(self._cut(tile), self._axes, axis_index_groups=groups)
        return jnp.asarray(total, tile.dtype)

    def move(self, tile: jax.Array) -> Any:
        if self._step.kind is StepKind.PERMUTE:
            return self._permute(tile)
        if self._step.kind is StepKind.ALL_GATHER:
            return self._gather(tile)
        groups = self._groups(self._new)
        blocks = lax.all_to_all(
            self._cut(tile), self._axes, 0, 0, axis_index_groups=groups.tolist(), tiled=True
        )
        return self._joined(blocks, groups)

    def _gather(self, tile: jax.Array) -> Any:
        """The blocks arrive in order in one buffer, so along leading dims nothing is copied."""
        blocks = lax.all_gather(
            tile, self._axes, axis_index_groups=self._groups(self._old).tolist()
        )
        rank = len(self._block)
        grid = blocks.reshape(*self._new_grid, *self._block)
        paired = grid.transpose([axis for dim in range(rank) for axis in (dim, rank + dim)])
        return paired.reshape(self._step.layout.tile_shape(self._shape))

    def _permute(self, tile: jax.Array) -> Any:
        pieces = missing_pieces(self._shape, self._before, self._step.layout)
        ends = zip(self._step.senders, pieces.receivers.tolist(), strict=True)
        pairs = [(self._places[sender], self._places[receiver]) for sender, receiver in ends]
        keepers = set(self._places.values()) - {receiver for _, receiver in pairs}
        if keepers.isdisjoint(sender for sender, _ in pairs):
            return lax.ppermute(tile, self._axes, pairs + [(place, place) for place in keepers])
        # A source may be named only once, and a device that receives nothing gets zeros.
        keeps = self._mine(np.isin(range(len(self._places)), list(keepers)))
        return jnp.where(keeps, tile, lax.ppermute(tile, self._axes, pairs))

    def _groups(self, starts: Ints) -> Ints:
        """The groups, each in the row-major order of these tiles."""
        places = ([self._places[device] for device in group] for group in self._step.groups)
        return np.array([sorted(group, key=starts.tolist().__getitem__) for group in places])

    def _cut(self, tile: jax.Array) -> jax.Array:
        """The tile's blocks in row-major order, along a new leading dim."""
        starts = (np.multiply(place, self._block) for place in np.ndindex(self._old_grid))
        spans = ((start.tolist(), (start + self._block).tolist()) for start in starts)
        return jnp.stack([lax.slice(tile, *span) for span in spans])

    def _joined(self, blocks: jax.Array, groups: Ints) -> jax.Array:
        """The tile that the blocks from a group's members make up.

        XLA on CPUs has a buffer for each block of an all-to-all, so joining them one by one spares
        the copies that stacking and transposing would take.
        """
        orders = np.empty((len(self._places), groups.shape[1]), dtype=np.int64)
        for group in groups:
            orders[group] = sorted(range(len(group)), key=self._old[group].tolist().__getitem__)
        parts = [blocks[self._mine(column)] for column in orders.T]
        for dim, count in reversed(list(enumerate(self._new_grid))):
            parts = [
                lax.concatenate(parts[i : i + count], dim) for i in range(0, len(parts), count)
            ]
        return parts[0]

    def _mine(self, by_device: Any) -> Any:
        """This device's entry, which is a constant if all are equal."""
        if (by_device == by_device[0]).all():
            return by_device[0].item()
        return jnp.asarray(by_device)[lax.axis_index(self._axes)]
