"""The symbolic dims of a model's inputs, and the sizes that the user gives them."""

import re
from collections.abc import Mapping
from functools import lru_cache

import onnx_ir as ir

from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.errors import InputError, unknown_name

_NO_NAME = re.compile(r"\W*|-\d+")
"""What exporters write for "any size", such as `?` or `-1`. Two such dims are unrelated."""

_MAX_SIZE = 2**40


def declared_dims(value: ir.Value) -> list[int | str]:
    """An input's shape as sizes and names. A dim without a name is called `input:axis`."""
    dims: list[int | str] = []
    for axis, dim in enumerate(value.shape or ()):
        if isinstance(dim, int) and dim >= 0:
            dims.append(dim)
        elif isinstance(dim, int) or _NO_NAME.fullmatch(dim.value or ""):
            dims.append(f"{value.name}:{axis}")
        else:
            dims.append(str(dim.value))
    return dims


def symbolic_dims(model: OnnxModel) -> dict[str, str]:
    """The inputs' dims that have a name or a formula, each with the first input that has it."""
    needed: dict[str, str] = {}
    for value in model.inputs:
        for dim in declared_dims(value):
            if isinstance(dim, str):
                needed.setdefault(dim, str(value.name))
    return needed


def size_of(dim: int | str | None, dims: Mapping[str, int]) -> int | None:
    """A dim's size: as given by name, or else worked out if it is a formula of given dims."""
    if not isinstance(dim, str):
        return dim if dim is not None and dim >= 0 else None
    if dim in dims:
        return dims[dim]
    variables = _variables(dim)
    if variables is None or not variables <= dims.keys():
        return None
    return _evaluated(dim, tuple((name, dims[name]) for name in sorted(variables)))


def check_dims(model: OnnxModel, dims: Mapping[str, int]) -> None:
    """Refuses names that the model lacks, and sizes that are none."""
    known = symbolic_dims(model)
    for name, size in dims.items():
        if name not in known and not _is_declared_elsewhere(model, name):
            raise InputError(unknown_name("dim", name, known))
        if not isinstance(size, int) or not 0 <= size < _MAX_SIZE:
            raise InputError(f"dim {name!r} must be a whole number from 0 to 2^40, not {size!r}")


def input_shapes(model: OnnxModel, dims: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """The shape of each input. For a sequence it is that of an element, and for a map it is ()."""
    check_dims(model, dims)
    shapes = {}
    unsized: dict[int | str, str | None] = {}
    for value in model.inputs:
        sizes = _sizes(value, dims)
        unsized |= {dim: value.name for dim, size in sizes if size is None and dim not in unsized}
        shapes[str(value.name)] = tuple(size or 0 for _, size in sizes)
    if unsized:
        plain = symbolic_dims(model).keys()
        asked = [dim for dim in unsized if not (_variables(dim) or {""}) <= plain] or unsized
        flags = " ".join(f"--dim {dim}=N" for dim in asked)
        name = unsized[next(iter(asked))]
        raise InputError(f"input {name!r} has a symbolic dim with no size; add {flags}")
    return shapes


def _sizes(value: ir.Value, dims: Mapping[str, int]) -> list[tuple[int | str, int | None]]:
    """Each dim of an input, with its size if that is known."""
    if value.shape is None:
        rank = sum(name.startswith(f"{value.name}:") for name in dims)
        if not rank and isinstance(value.type, ir.TensorType):
            raise InputError(
                f"input {value.name!r} declares no shape; add --dim {value.name}:0=N, and so on "
                "for each axis"
            )
        return [(f"{value.name}:{axis}", dims.get(f"{value.name}:{axis}")) for axis in range(rank)]
    sizes = []
    for dim, written in zip(declared_dims(value), value.shape, strict=True):
        size = size_of(dim, dims)
        sizes.append((dim, dims.get(str(written)) if size is None else size))
    return sizes


def _is_declared_elsewhere(model: OnnxModel, name: str) -> bool:
    """Whether a name is an axis of an input without a shape, or occurs in any declared shape."""
    input, _, axis = str(name).rpartition(":")
    if axis.isdecimal() and any(v.name == input and v.shape is None for v in model.inputs):
        return True
    values = (*model.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs))
    written = {str(d) for value in values for d in value.shape or () if not isinstance(d, int)}
    return name in written or any(name in (_variables(dim) or ()) for dim in written)


@lru_cache(maxsize=4096)
def _variables(dim: int | str) -> frozenset[str] | None:
    """The names in a formula such as `past + seq`, or None for a dim that is no formula."""
    # Powers are left out, since a short text could ask for a number too large to compute.
    if not isinstance(dim, str) or dim.isidentifier() or "**" in dim or "^" in dim:
        return None
    try:
        variables = ir.SymbolicDim(dim).free_symbols()
    except (ValueError, TypeError, ArithmeticError):
        return None
    return None if variables == {dim} else variables


@lru_cache(maxsize=4096)
def _evaluated(formula: str, bindings: tuple[tuple[str, int], ...]) -> int | None:
    try:
        size = ir.SymbolicDim(formula).evaluate(dict(bindings))
    except (ValueError, TypeError, ArithmeticError):
        return None
    return size if isinstance(size, int) and 0 <= size < _MAX_SIZE else None
