"""The operators on sequences, followed tensor by tensor. ONNX's inference forgets their number."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from shardplan.formats.onnx.shapes.info import Info, sequence_of
from shardplan.formats.onnx.shapes.one_node import Contents, shape_inputs

_MAX_ITEMS = 100_000


def sequence_output(node: ir.Node, inputs: Sequence[Info], contents: Contents) -> Info | None:
    """The output of an operator that builds or takes apart a known sequence, or else None."""
    if not contents.keys() >= set(shape_inputs(node)):
        return None
    if node.op_type == "SequenceEmpty":
        return sequence_of([], ir.DataType(node.attributes.get_int("dtype", 1)))
    if not inputs or not all(info.has_shape or info.items is not None for info in inputs[:1]):
        return None
    first = inputs[0]
    if node.op_type == "SequenceConstruct":
        return sequence_of(inputs, first.dtype)
    if node.op_type == "SplitToSequence":
        return _split(node, first, contents)
    if first.items is None:
        return None
    items = list(first.items)
    position = next((int(array.item()) for array in contents.values()), None)
    match node.op_type:
        case "Identity":
            return first
        case "Optional" | "OptionalGetElement":
            return replace(first, is_optional=node.op_type == "Optional")
        case "SequenceAt":
            return items[position or 0]
        case "SequenceInsert":
            items.insert(len(items) if position is None else position, inputs[1])
            return sequence_of(items, first.dtype)
        case "SequenceErase":
            del items[-1 if position is None else position]
            return sequence_of(items, first.dtype)
        case "ConcatFromSequence" if all(item.has_shape for item in items):
            return _concatenated(node, items)
    return None


def _split(node: ir.Node, whole: Info, contents: Contents) -> Info | None:
    axis = range(len(whole.sizes))[node.attributes.get_int("axis", 0)]
    before, length, after = whole.sizes[:axis], whole.sizes[axis], whole.sizes[axis + 1 :]
    split = contents.get(1)
    if split is not None and split.ndim:
        lengths = split.tolist()
    else:
        step = 1 if split is None else int(split)
        if length > step * _MAX_ITEMS:
            return None
        lengths = [min(step, length - start) for start in range(0, length, step)]
    keeps_axis = split is not None or node.attributes.get_int("keepdims") != 0
    shapes = [(*before, size, *after) if keeps_axis else (*before, *after) for size in lengths]
    return sequence_of([Info(whole.dtype, shape) for shape in shapes], whole.dtype)


def _concatenated(node: ir.Node, items: Sequence[Info]) -> Info:
    axis, shape = node.attributes.get_int("axis", 0), list(items[0].sizes)
    if node.attributes.get_int("new_axis", 0):
        shape.insert(axis % (len(shape) + 1), len(items))
    else:
        shape[axis] = sum(item.sizes[axis] for item in items)
    return Info(items[0].dtype, tuple(shape))
