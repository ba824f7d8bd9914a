"""Layouts from what users have at hand: typed text, plain data and JAX shardings."""

import ast
import re
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, StringConstraints

from shardplan.formats.schema import Schema, validate, without_empty
from shardplan.formats.trees import is_container
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import MAX_DEVICES, Layout, Mesh

LayoutLike = Any
"""A `Layout`, its plain data, or an object with the attributes of a JAX sharding."""

_WHOLE = ("-", "_", "none")


def parse_shape(text: object) -> object:
    """Reads "8,4096" or "8x4096". A size may also be a name."""
    if not isinstance(text, str):
        return text
    sizes = re.split(r"[,\s]+|(?<=\d)[xX](?=\d)", text.strip("()[], "))
    return [int(size) if re.fullmatch(r"-?\d{1,30}", size) else size for size in sizes if size]


def parse_mesh(text: object) -> object:
    """Reads "x=2,y=4"."""
    if not isinstance(text, str):
        return text
    entry = r"""['"]?([\w.]+)['"]?\s*[=:]\s*(\d+)"""
    axes = re.findall(entry, text)
    if not axes or re.sub(entry, "", text).strip("{}, "):
        raise InputError(f"expected a mesh such as x=2,y=4, not {text!r}")
    if len(dict(axes)) < len(axes):
        raise InputError(f"the mesh {text} names an axis twice")
    return dict(axes)


def parse_devices(text: object) -> object:
    """Reads "0-3,8,9", where ranges include both ends."""
    if not isinstance(text, str):
        return text
    devices: list[int] = []
    for term in filter(None, re.split(r"[,\s]+", text.strip("[] "))):
        if not (match := re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", term)):
            raise InputError(f"expected devices such as 0-3,8,9, not {text!r}")
        first, last = int(match[1]), int(match[2] or match[1])
        devices += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        if len(devices) > MAX_DEVICES:
            raise InputError(f"a mesh has at most {MAX_DEVICES:,} devices")
    return devices


def parse_spec(text: object) -> object:
    """Reads "x*y,-", or the same as JAX prints it, "P(('x', 'y'), None)"."""
    if not isinstance(text, str):
        return text
    source = re.sub(r"^(?:P|PartitionSpec)\((.*)\)$", r"[\1]", re.sub("['\"]", "", text.strip()))
    quoted = re.sub(r"[^,()\[\]\s][^,()\[\]]*", lambda word: repr(word[0].strip()), source)
    try:
        entries = ast.literal_eval(quoted or "()")
    except (SyntaxError, ValueError):
        raise InputError(f"expected a spec such as x*y,-,z, not {text!r}") from None
    return [entries] if isinstance(entries, str) else entries


def _parse_axes(entry: object) -> object:
    if not isinstance(entry, str):
        return [] if entry is None else entry
    return [] if entry.lower() in _WHOLE else re.split("[*,]", entry)


Axes = Annotated[
    list[Annotated[str, StringConstraints(strip_whitespace=True)]], BeforeValidator(_parse_axes)
]
Spec = Annotated[list[Axes], BeforeValidator(parse_spec)]


class MeshSchema(Schema):
    mesh: Annotated[dict[str, PositiveInt], BeforeValidator(parse_mesh)]
    devices: Annotated[list[NonNegativeInt] | None, BeforeValidator(parse_devices)] = None
    nested: bool = False


class LayoutSchema(MeshSchema):
    spec: Spec = Field(default_factory=list)
    partial: Axes = Field(default_factory=list)

    def layout(self) -> Layout:
        return Layout(Mesh(self.mesh, self.devices), self.spec, self.partial, self.nested)


def encode_layout(layout: Layout) -> dict[str, Any]:
    """A layout as plain `mesh`, `devices` and `spec`, which `as_layout` reads back."""
    document = {
        "mesh": dict(layout.mesh.shape),
        "devices": list(layout.mesh.devices),
        "spec": [list(axes) for axes in layout.spec],
    }
    return document | without_empty(partial=list(layout.partial), nested=layout.nested)


def is_layout(value: object) -> bool:
    """Whether a value is one layout, rather than a container of them."""
    if isinstance(value, Mapping):
        return "mesh" in value and value.keys() <= LayoutSchema.model_fields.keys()
    return not is_container(value)


def as_layout(sharding: LayoutLike) -> Layout:
    """A `Layout` from one, from its plain data, or from a JAX sharding."""
    if isinstance(sharding, Layout):
        return sharding
    if isinstance(sharding, Mapping):
        return validate(LayoutSchema, dict(sharding)).layout()
    if getattr(sharding, "memory_kind", None) == "pinned_host":
        raise InputError(
            "the memory kind 'pinned_host' has no price in a plan; reshard in device memory, "
            "and go to or from pinned_host with jax.device_put"
        )
    if hasattr(sharding, "mesh") and hasattr(sharding, "spec"):
        spec = sharding.spec
        partial = sorted(getattr(spec, "unreduced", ()))
        return Layout(_as_mesh(sharding.mesh), getattr(spec, "partitions", spec), partial)
    if len(only := list(getattr(sharding, "device_set", ()))) == 1:
        return Layout(Mesh({"device": 1}, [only[0].id]))
    raise InputError(f"expected a Layout, its plain data or a NamedSharding, not {sharding!r:.60}")


def _as_mesh(mesh: Any) -> Mesh:
    if type(mesh).__name__ == "AbstractMesh":
        return Mesh(mesh.shape)
    return Mesh(mesh.shape, [getattr(device, "id", device) for device in np.ravel(mesh.devices)])


def is_key_array(array: Any) -> bool:
    """Whether it is an array of JAX's random keys, or stands for one."""
    return str(getattr(array, "dtype", "")).startswith("key<")


def stored_as(array: Any) -> tuple[Shape, Any]:
    """The shape and dtype of an array's data. Each random key is a further dim of uint32."""
    if is_key_array(array):
        return (*array.shape, array.dtype.itemsize // 4), "uint32"
    return tuple(array.shape), array.dtype
