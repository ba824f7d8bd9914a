"""An array's shape and dtype as problem files give them."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field

from shardplan.formats.dtypes import dtype_name
from shardplan.formats.shardings import parse_shape
from shardplan.model.errors import InputError, check_known
from shardplan.model.hardware.cluster import Cluster, uniform_cluster
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout

Sizes = Annotated[
    list[Annotated[int | str, Field(union_mode="left_to_right")]], BeforeValidator(parse_shape)
]


Dtype = Annotated[str, BeforeValidator(dtype_name)]


def check_dims(dims: Iterable[str], sizes: Iterable[int | str]) -> None:
    """Refuses a dim that is not named among the sizes."""
    names = dict.fromkeys(size for size in sizes if isinstance(size, str))
    check_known("dim", dims, names)


def sized(shape: Iterable[int | str], dims: Mapping[str, int]) -> Shape:
    """The shape with each named size replaced by its value in `dims`."""
    try:
        return tuple(dims[size] if isinstance(size, str) else size for size in shape)
    except KeyError as error:
        name = error.args[0]
        raise InputError(
            f"shape: {name!r} is no whole number; if it is a name, give --dim {name}=N"
        ) from None


def cluster_for(*layouts: Layout) -> Cluster:
    """Uniform links between all devices up to the last that the layouts use."""
    return uniform_cluster(1 + max((max(layout.mesh.devices) for layout in layouts), default=0))
