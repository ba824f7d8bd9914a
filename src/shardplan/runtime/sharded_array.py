"""A numpy array that lies on devices, and running reshard steps on one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardplan.formats.shardings import LayoutLike, as_layout
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape, extent, index
from shardplan.model.layouts.layout import Layout
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.rules import equivalent
from shardplan.model.reshard.steps import Steps
from shardplan.model.weight_sync.evaluate import Schedule
from shardplan.model.weight_sync.problem import ManyProblem
from shardplan.model.weight_sync.transfers import Round, rounds
from shardplan.planners.reshard.executor import run_steps
from shardplan.planners.weight_sync.executor import Tiles, run_rounds
from shardplan.runtime.backend import Backend
from shardplan.runtime.communicator import Communicator
from shardplan.runtime.reductions import Array


@dataclass(frozen=True, eq=False)
class ShardedArray:
    """An array of `shape`, as one numpy array for each device of its `sharding`."""

    shape: Shape
    sharding: Layout
    shards: Mapping[int, Array] = field(repr=False)

    def __post_init__(self) -> None:
        for device, box in self.sharding.tiles(self.shape).items():
            shard = self.shards.get(device)
            if shard is None or shard.shape != extent(box) or shard.dtype != self.dtype:
                raise InputError(
                    f"device {device} needs a shard of shape {extent(box)}, all of one dtype"
                )

    @classmethod
    def split(cls, array: ArrayLike, sharding: LayoutLike, seed: int = 0) -> "ShardedArray":
        """Copies an array into tiles. With pending sums, each element goes to a random summand."""
        whole, layout = np.asarray(array), as_layout(sharding)
        mesh = layout.mesh
        shards = {
            device: whole[index(box)].copy() for device, box in layout.tiles(whole.shape).items()
        }
        zero = np.array(-0.0).astype(whole.dtype)  # Adding it changes no bit, not even of -0.0.
        for axis in layout.partial:
            rng = np.random.default_rng([seed, mesh.names.index(axis)])
            owners = np.asarray(rng.integers(mesh.shape[axis], size=whole.shape, dtype=np.uint16))
            for device, position in zip(mesh.devices, mesh.positions([axis]), strict=True):
                shards[device][owners[index(layout.tiles(whole.shape)[device])] != position] = zero
        return cls(whole.shape, layout, shards)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.shards[self.sharding.mesh.devices[0]].dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """The whole array, with pending sums carried out."""
        layout, whole = self.sharding, np.empty(self.shape, self.dtype)
        for first, *others in layout.mesh.groups(layout.partial).tolist():
            summands = (self.shards[device] for device in others)
            whole[index(layout.tiles(self.shape)[first])] = sum(summands, self.shards[first])
        return whole if dtype is None else whole.astype(dtype)

    def same_bits(self, other: "ShardedArray") -> bool:
        return self.shards.keys() == other.shards.keys() and all(
            shard.tobytes() == other.shards[device].tobytes()
            for device, shard in self.shards.items()
        )


def apply_steps(
    backend: Backend,
    problem: ReshardProblem,
    steps: Steps,
    array: ShardedArray,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """The array in the target layout, in `out` if given. Its own shards stay as they are."""
    shape, dtype, target = problem.shape, problem.dtype, problem.target
    _require("the array", array, shape, dtype, problem.source)
    if out is not None:
        _require("out", out, shape, dtype, target)
    tiles = [array.shards.get(rank, np.empty(0, dtype)) for rank in range(backend.size)]
    results = backend.run(partial(_follow_steps, shape, problem.source, steps), tiles)
    return _collected(shape, target, {d: results[d] for d in target.mesh.devices}, out)


def apply_schedule(
    backend: Backend,
    problem: ManyProblem,
    schedule: Schedule,
    arrays: Mapping[str, ShardedArray],
    out: Mapping[str, ShardedArray] | None = None,
) -> dict[str, ShardedArray]:
    """The arrays by target name. Ranks donate copies, so the caller's shards stay as they are."""
    for name, target_name, change in problem.arrays:
        _require(name, arrays.get(name), change.shape, change.dtype, change.source)
        if out is not None:
            wanted = change.shape, change.target_dtype, change.target
            _require(f"{target_name} in out", out.get(target_name), *wanted)
    ranks = range(backend.size)
    sources = [
        {e.name: arrays[e.name].shards[r] for e in problem.arrays if r in arrays[e.name].shards}
        for r in ranks
    ]
    program = partial(_follow_rounds, problem.donate, problem.preallocated)
    results = backend.run(program, [rounds(problem, schedule, r) for r in ranks], sources)
    return {
        name: _collected(
            change.shape,
            change.target,
            {device: results[device][name] for device in change.target.mesh.devices},
            out[name] if out else None,
        )
        for _, name, change in problem.arrays
    }


def _require(name: str, array: object, shape: Shape, dtype: str, layout: Layout) -> None:
    if not (
        isinstance(array, ShardedArray)
        and (array.shape, array.dtype) == (shape, np.dtype(dtype))
        and equivalent(shape, array.sharding, layout)
    ):
        raise InputError(
            f"{name} must be a ShardedArray of {dtype}{list(shape)}, "
            f"laid out as {layout} on the mesh {layout.mesh} of the plan"
        )


def _collected(
    shape: Shape, layout: Layout, shards: dict[int, Array], out: ShardedArray | None
) -> ShardedArray:
    if out is None:
        return ShardedArray(shape, layout, shards)
    for device, shard in shards.items():
        out.shards[device][...] = shard
    return out


def _follow_steps(
    shape: Shape, source: Layout, steps: Steps, world: Communicator, tile: Array
) -> Array:
    return run_steps(world, tile.copy(), shape, source, steps)


def _follow_rounds(
    donate: bool, preallocated: bool, world: Communicator, own: list[Round], sources: Tiles
) -> Tiles:
    tiles = {name: tile.copy() for name, tile in sources.items()}
    return run_rounds(world, own, tiles, donate=donate, preallocated=preallocated)
