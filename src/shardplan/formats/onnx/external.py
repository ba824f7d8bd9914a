"""Weights that a model keeps in other files."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PureWindowsPath

import onnx_ir as ir

from shardplan.model.errors import InputError

Replacement = Callable[[ir.ExternalTensor], ir.TensorProtocol]


def link_external_data(model: ir.Model, path: Path) -> list[ir.ExternalTensor]:
    """Points each external tensor at its file, which must lie in the model's folder.

    If the model is a symlink, as in a Hugging Face cache, its target's folder counts too.
    """
    folders = (path.parent.resolve(), path.resolve().parent)
    linked = []

    @cache
    def file_at(location: str) -> Path | None:
        written = PureWindowsPath(location)  # It knows both kinds of separator.
        if not location or "\0" in location or written.anchor or ".." in written.parts:
            return None
        file = (path.parent / location).resolve()
        return file if any(map(file.is_relative_to, folders)) else None

    def link(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        name, offset = tensor.name or "", tensor.offset or 0
        if (file := file_at(str(tensor.location))) is None:
            raise InputError(f"weight {name!r} lies outside the model's folder")
        if offset < 0:
            raise InputError(f"weight {name!r} has a negative offset")
        linked.append(
            ir.ExternalTensor(
                file, offset, tensor.length, tensor.dtype, shape=tensor.shape, name=name
            )
        )
        return linked[-1]

    for value in initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = link(value.const_value)
    replace_in_attributes(model, link)
    return linked


def initializers(model: ir.Model) -> Iterator[ir.Value]:
    """Those of all subgraphs too."""
    inner = (graph for function in model.functions.values() for graph in function.subgraphs())
    return (value for graph in (*model.graphs(), *inner) for value in graph.initializers.values())


def replace_in_attributes(model: ir.Model, replacement: Replacement) -> None:
    """Replaces the external tensors that nodes such as Constant hold."""
    for nodes in (model.graph.all_nodes(), *(f.all_nodes() for f in model.functions.values())):
        for node in nodes:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, replacement(attribute.value))
