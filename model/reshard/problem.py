"""One array, the layout that it has, and the layout that it should get."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import auto
from functools import cached_property

import ml_dtypes  # noqa: F401  (teaches numpy the names of narrow floats)
import numpy as np

from shardplan.model.communication.collectives import MAX_RANKS, Choice
from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError, unknown_name
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Ints, Layout

MAX_RANK = 16
MAX_ARRAY_BYTES = 2**48
UNLIMITED = 2**62

DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "complex64", "complex128", "bool"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


class Objective(Choice):
    """Each is summed over the steps: predicted seconds, or what the busiest device receives."""

    TIME = auto()
    BYTES = auto()


@dataclass(frozen=True)
class ReshardProblem:
    """Devices in the layouts are positions in `cluster`."""

    shape: Shape
    dtype: str
    source: Layout
    target: Layout
    cluster: Cluster
    objective: Objective = Objective.TIME
    collectives_only: bool = False

    def __post_init__(self) -> None:
        check_array(self.shape, self.dtype, (self.source, self.target), self.cluster)
        source, target = self.source, self.target
        kept = source.mesh == target.mesh and set(target.partial) <= set(source.partial)
        if target.summands > 1 and not kept:
            raise InputError(
                "the target can only leave sums pending along the source's own partial axes, "
                "on the same mesh"
            )

    @cached_property
    def itemsize(self) -> int:
        return item_bytes(self.dtype)

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.cluster)

    @cached_property
    def capacities(self) -> Ints:
        return capacities(self.cluster)


def item_bytes(dtype: str) -> int:
    if dtype not in DTYPES:
        raise InputError(unknown_name("dtype", dtype, DTYPES))
    return np.dtype(dtype).itemsize


def capacities(cluster: Cluster) -> Ints:
    limits = (device.capacity for device in cluster.devices)
    return np.array([UNLIMITED if limit is None else limit for limit in limits], dtype=np.int64)


def with_capacities(cluster: Cluster, limits: Ints) -> Cluster:
    devices = (
        replace(device, memory=None if limit >= UNLIMITED else limit, headroom=0)
        for device, limit in zip(cluster.devices, limits.tolist(), strict=True)
    )
    return replace(cluster, devices=tuple(devices))


def check_array(shape: Shape, dtype: str, layouts: Iterable[Layout], cluster: Cluster) -> None:
    """Raises `InputError` unless the array can have these layouts on the cluster."""
    if min(shape, default=0) < 0:
        raise InputError(f"the shape {list(shape)} has a negative size")
    nominal = math.prod(max(size, 1) for size in shape) * item_bytes(dtype)
    if len(shape) > MAX_RANK or nominal > MAX_ARRAY_BYTES:
        raise InputError(f"an array has at most {MAX_RANK} dims and 256 TiB")
    for layout in layouts:
        layout.with_rank(len(shape))
        last = max(layout.mesh.devices)
        if last >= MAX_RANKS:
            raise InputError(f"a reshard involves at most {MAX_RANKS:,} devices, numbered from 0")
        if last >= len(cluster):
            raise InputError(
                f"the mesh {layout.mesh} uses device {last}, "
                f"but the cluster has only devices 0 to {len(cluster) - 1}"
            )
