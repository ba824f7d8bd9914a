"""The names, shapes and dtypes of a model's arrays, from containers or safetensors headers."""

import json
from collections.abc import Iterator, Mapping
from glob import glob
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from shardplan.formats.array_schema import Dtype, Sizes, check_dims, sized
from shardplan.formats.files import reading
from shardplan.formats.schema import Schema, validate
from shardplan.formats.shardings import stored_as
from shardplan.formats.trees import flatten, is_container
from shardplan.model.errors import InputError, located
from shardplan.model.layouts.boxes import Shape

MAX_HEADER_BYTES = 100_000_000

_SAFETENSORS_DTYPES = {
    **{
        "bf16": "bfloat16",
        "f8_e4m3": "float8_e4m3fn",
        "f8_e5m2": "float8_e5m2",
        "c64": "complex64",
    },
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Parameter(NamedTuple):
    """`sharding` is the array's own, if it has one."""

    shape: Shape
    dtype: str
    sharding: Any


class _ParameterSchema(Schema):
    shape: Sizes
    dtype: Dtype | None = None
    name: str | None = None
    data_offsets: Any = None


def read_parameters(
    arrays: Any, folder: Path, dtype: str, dims: Mapping[str, int]
) -> dict[str, Parameter]:
    """`arrays` is a container or a file pattern, from `folder`. `dtype` is for bare shapes."""
    if isinstance(arrays, str | PathLike):
        paths = sorted(glob(str(arrays), root_dir=folder)) or [str(arrays)]  # noqa: PTH207
        arrays = [item for path in paths for item in _read_header(folder / path).items()]
    elif isinstance(arrays, Mapping):
        arrays = _without_metadata(arrays)
    elif isinstance(arrays, Iterator):
        arrays = list(arrays)
    if _is_parameter(arrays):
        raise InputError("expected arrays by name, a list of them or a safetensors file")
    parameters, sizes = {}, set[int | str]()
    for name, leaf in flatten(arrays, _is_parameter).items():
        if leaf is None:
            continue
        with located(name):
            entry = validate(_ParameterSchema, _described(leaf))
            stored_dtype = _SAFETENSORS_DTYPES.get(entry.dtype or "", entry.dtype or dtype)
            sharding = getattr(leaf, "sharding", None)
            parameters[name] = Parameter(sized(entry.shape, dims), stored_dtype, sharding)
            sizes.update(entry.shape)
    check_dims(dims, sizes)
    return parameters


def _read_header(path: Path) -> dict[str, Any]:
    """A safetensors file starts with the length of a JSON header. The weights are not read."""
    with reading(path), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length)) if 0 < length <= MAX_HEADER_BYTES else None
        if not isinstance(header, dict):
            raise InputError("not a safetensors file")
        return _without_metadata(header)


def _without_metadata(header: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def _is_parameter(value: Any) -> bool:
    """A shape, a record with one, or anything else that is no container."""
    if isinstance(value, Mapping):
        return any(str(key).lower() == "shape" for key in value)
    if isinstance(value, list | tuple):
        return all(isinstance(size, int | float | str) for size in value)
    return not is_container(value)


def _described(leaf: Any) -> Any:
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        shape, dtype = stored_as(leaf)
        return {"shape": list(shape), "dtype": dtype}
    return dict(leaf) if isinstance(leaf, Mapping) else {"shape": leaf}
