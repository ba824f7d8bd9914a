"""The arrays that can be laid out on devices: their dtypes and their limits."""

import math
from collections.abc import Iterable

import numpy as np

from shardplan.model.communication.collectives import MAX_RANKS
from shardplan.model.errors import InputError, unknown_name
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout

MAX_RANK = 16


MAX_ARRAY_BYTES = 2**48


DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "complex64", "complex128", "bool"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def item_bytes(dtype: str) -> int:
    """The bytes of one element. Raises `InputError` for a dtype that cannot be laid out."""
    if dtype not in DTYPES:
        raise InputError(unknown_name("dtype", dtype, DTYPES))
    return np.dtype(dtype).itemsize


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
