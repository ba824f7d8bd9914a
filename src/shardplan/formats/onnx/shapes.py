"""Fixes a model's symbolic dims and infers the shapes that follow."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
import onnx_shape_inference as inference

from shardplan.formats.onnx.external import initializers
from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.errors import InputError, unknown_name

_SMALL = 64
"""Tensors of up to this many elements can describe shapes, so their content is read."""


def symbolic_dims(model: OnnxModel) -> dict[str, str]:
    """The dims that need a size, each with the first input that has it."""
    needed: dict[str, str] = {}
    for value in model.inputs:
        for dim in declared_dims(value):
            if isinstance(dim, str):
                needed.setdefault(dim, str(value.name))
    return needed


def declared_dims(value: ir.Value) -> list[int | str]:
    """An input's shape as sizes and names. A dim without a name is called `input:axis`."""
    dims: list[int | str] = []
    for axis, dim in enumerate(value.shape or ()):
        name = dim.value if isinstance(dim, ir.SymbolicDim) else None
        dims.append(dim if isinstance(dim, int) and dim >= 0 else name or f"{value.name}:{axis}")
    return dims


def check_dims(model: OnnxModel, dims: Mapping[str, int]) -> None:
    """Refuses names that the model lacks, and sizes that are none."""
    known = symbolic_dims(model)
    for name, size in dims.items():
        if name not in known:
            raise InputError(unknown_name("dim", name, known))
        if not isinstance(size, int) or not 0 <= size < 2**40:
            raise InputError(f"dim {name!r} must be a whole number from 0 to 2^40, not {size!r}")


def input_shapes(model: OnnxModel, dims: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """The shape of each input, once every symbolic dim has a size."""
    needed = symbolic_dims(model)
    check_dims(model, dims)
    if unbound := [name for name in needed if name not in dims]:
        flags = " ".join(f"--dim {name}=N" for name in unbound)
        raise InputError(
            f"input {needed[unbound[0]]!r} has a symbolic dim with no size; add {flags}"
        )
    shapes = {}
    for value in model.inputs:
        if value.shape is None:
            raise InputError(f"input {value.name!r} declares no shape")
        shapes[str(value.name)] = tuple(
            dims[dim] if isinstance(dim, str) else dim for dim in declared_dims(value)
        )
    return shapes


def infer_shapes(model: OnnxModel, dims: Mapping[str, int]) -> None:
    """Annotates the model in place, which unlinks its external data: do not save it afterwards."""
    for value, shape in zip(model.inputs, input_shapes(model, dims).values(), strict=True):
        value.shape = ir.Shape(shape)
    for value in _inner_values(model):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([_bound(dim, dims) for dim in value.shape])
    for value in initializers(model.ir):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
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


def _gather_block_quantized(context: inference.ShapeInferenceContext, node: ir.Node) -> None:
    """The one operator of deployed decoders that the library lacks."""
    table, indices, scales = inference.check_inputs(node, "data", "indices", "scales")
    if table.shape is None or indices.shape is None:
        return
    axis = node.attributes.get_int("gather_axis", 0) % len(table.shape)
    dims = list(table.shape)
    if table.dtype is ir.DataType.UINT8:  # Several elements share a byte.
        dims[-1] *= 8 // node.attributes.get_int("bits", 4)
    dims[axis : axis + 1] = indices.shape
    context.set_shape_and_dtype(node.outputs[0], ir.Shape(dims), scales.dtype)


inference.registry.register("com.microsoft", "GatherBlockQuantized")(_gather_block_quantized)


def known_integers(value: ir.Value) -> tuple[int, ...] | None:
    """The elements of a small integer tensor, if they are known without running the model."""
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is not None and tensor.size <= _SMALL and tensor.dtype.is_integer():
        try:
            return tuple(tensor.numpy().ravel().tolist())
        except ValueError as error:
            raise InputError(f"the data of {value.name!r} does not fit its shape") from error
    elements = json.loads(value.metadata_props.get(inference.SYM_DATA_KEY, "null"))
    return tuple(elements) if elements and all(isinstance(e, int) for e in elements) else None


def _inner_values(model: OnnxModel) -> Iterator[ir.Value]:
    yield from (value for body in model.graph.subgraphs() for value in body.inputs)
    yield from (value for node in model.graph.all_nodes() for value in node.outputs)


def _bound(dim: int | ir.SymbolicDim, dims: Mapping[str, int]) -> int | None:
    """Other names are forgotten, since the library would read them as formulas."""
    return dims.get(dim.value or "") if isinstance(dim, ir.SymbolicDim) else dim
