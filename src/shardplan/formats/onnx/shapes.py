"""Fixes a model's symbolic dims and infers the shapes that follow."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
import onnx_shape_inference as inference

from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.errors import InputError, unknown_name

_SMALL = 64
"""Tensors of up to this many elements can describe shapes, so their content is read."""


def symbolic_dims(model: OnnxModel) -> dict[str, str]:
    """The dims that need a size, each with an input that has it."""
    return {
        name: str(value.name)
        for value in reversed(model.inputs)
        for axis in reversed(range(len(value.shape or ())))
        for name in _symbols(value, axis)
    }


def input_shapes(model: OnnxModel, dims: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """The shape of each input, once every symbolic dim has a size."""
    needed = symbolic_dims(model)
    for name, size in dims.items():
        if name not in needed:
            raise InputError(unknown_name("dim", name, needed))
        if not isinstance(size, int) or not 0 <= size < 2**40:
            raise InputError(f"dim {name!r} must be a whole number from 0 to 2^40, not {size!r}")
    if unbound := [name for name in reversed(needed) if name not in dims]:
        flags = " ".join(f"--dim {name}=N" for name in unbound)
        raise InputError(
            f"input {needed[unbound[0]]!r} has a symbolic dim with no size; add {flags}"
        )
    shapes = {}
    for value in model.inputs:
        if value.shape is None:
            raise InputError(f"input {value.name!r} declares no shape")
        shapes[str(value.name)] = tuple(
            _size(value, axis, dims) for axis in range(len(value.shape))
        )
    return shapes


def infer_shapes(model: OnnxModel, dims: Mapping[str, int]) -> None:
    """Annotates the model in place, which unlinks its external data: do not save it afterwards."""
    for value, shape in zip(model.inputs, input_shapes(model, dims).values(), strict=True):
        value.shape = ir.Shape(shape)
    for value, tensor in list(model.external_tensors()):
        value.shape, value.dtype = tensor.shape, tensor.dtype
        if tensor.size > _SMALL or not Path(tensor.path).is_file():
            value.const_value = None
    # Exporters leave stale sizes on tensors inside a dynamic model, so inference has the last word.
    try:
        inference.infer_symbolic_shapes(
            model.ir, policy="override", warn_on_missing=False, adopt_declared_symbols=False
        )
    except (inference.ShapeInferenceError, inference.OpUsageError) as error:
        raise InputError(f"the shapes do not fit together: {error}") from error
    for value in _produced(model):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([_bound(dim, dims) for dim in value.shape])


def known_integers(value: ir.Value) -> tuple[int, ...] | None:
    """The elements of a small integer tensor, if they are known without running the model."""
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is not None and tensor.size <= _SMALL and tensor.dtype.is_integer():
        return tuple(tensor.numpy().ravel().tolist())
    elements = json.loads(value.metadata_props.get(inference.SYM_DATA_KEY, "null"))
    return tuple(elements) if elements and all(isinstance(e, int) for e in elements) else None


def _produced(model: OnnxModel) -> Iterator[ir.Value]:
    return (value for node in model.graph.all_nodes() for value in node.outputs)


def _bound(dim: int | ir.SymbolicDim, dims: Mapping[str, int]) -> int | ir.SymbolicDim:
    return dims.get(dim.value or "", dim) if isinstance(dim, ir.SymbolicDim) else dim


def _symbols(value: ir.Value, axis: int) -> list[str]:
    """What a user must bind for this axis. A dim without a name is called `input:axis`."""
    dim = (value.shape or ())[axis]
    if isinstance(dim, int) and dim >= 0:
        return []
    return [dim.value if isinstance(dim, ir.SymbolicDim) and dim.value else f"{value.name}:{axis}"]


def _size(value: ir.Value, axis: int, dims: Mapping[str, int]) -> int:
    names, dim = _symbols(value, axis), (value.shape or ())[axis]
    return dim if isinstance(dim, int) and not names else dims[names[0]]
