"""The outputs of one node without subgraphs: their shapes, and their content if that is known.

Three sources are asked in turn, each only for what the earlier ones left open: ONNX's own shape
inference, the onnx-shape-inference library, which knows ONNX Runtime's extra operators, and ONNX
Runtime itself. The last two may guess, so they are asked only when there is nothing to guess.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnx_shape_inference as library
from numpy.typing import NDArray

from shardplan.formats.onnx.protobuf import serialised
from shardplan.formats.onnx.session import OrtSession, dtype_named, kernel_session
from shardplan.formats.onnx.shapes.info import Info, from_array, from_proto, from_value, zeros
from shardplan.model.errors import InputError

Contents = Mapping[int, NDArray[Any]]
"""The content of some of a node's inputs, by position."""

_MAX_TRIAL_BYTES = 2**30
"""A node is run for its shapes only if its inputs are smaller than this."""

_SHAPE_INPUTS = {
    """NonZero Unique ConstantOfShape HannWindow HammingWindow BlackmanWindow StringSplit
    StringNormalizer ImageDecoder Tokenizer""": (0,),
    """Reshape Expand Tile Split Squeeze Unsqueeze ExpandDims TopK OneHot Upsample Compress
    CenterCropPad AffineGrid SplitToSequence SequenceAt SequenceErase RemovePadding ReduceSum
    ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceSumSquare""": (1,),
    "MaxUnpool SequenceInsert": (2,),
    "CropAndResize": (3,),
    "MelWeightMatrix": (0, 1),
    "Col2Im DFT": (1, 2),
    "Pad STFT": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "NonMaxSuppression BeamSearch WhisperBeamSearch GreedySearch Sampling": (0, 1, 2, 3, 4),
}
_SHAPE_INPUTS_BY_TYPE = {op: at for ops, at in _SHAPE_INPUTS.items() for op in ops.split()}


def shape_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs whose content decides the shapes of a node's outputs."""
    positions = _SHAPE_INPUTS_BY_TYPE.get(node.op_type, ())
    return [at for at in positions if at < len(node.inputs) and node.inputs[at] is not None]


class NodeEvaluator:
    """Remembers its answers, since a model's layers ask the same questions again and again."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = dict(model.opset_imports)
        self._ir_version = max(4, model.ir_version)
        self._shapes: dict[Hashable, list[Info]] = {}
        self._sessions: dict[Hashable, OrtSession] = {}
        self._contents: dict[Hashable, list[Any]] = {}

    def shapes(self, node: ir.Node, inputs: Sequence[Info], contents: Contents) -> list[Info]:
        """What can be said of each output. Raises `InputError` if the inputs do not suit."""
        key = _question(node, contents), tuple(inputs)
        if key not in self._shapes:
            self._shapes[key] = self._infer(node, inputs, contents)
        return self._shapes[key]

    def contents(self, node: ir.Node, contents: Contents) -> list[Any]:
        """Each output's content, given that of every input. None for an output left out."""
        key = _question(node, contents)
        if key not in self._contents:
            results = self.run(node, contents)
            if sum(np.size(result) for result in results) > 4096:
                return results
            self._contents[key] = results
        return self._contents[key]

    def run(self, node: ir.Node, contents: Contents) -> list[Any]:
        """Runs the node in ONNX Runtime, as `contents` does but without remembering."""
        # Without shapes, since ONNX's inference objects to some that the kernels accept.
        dtypes = {at: from_array(array).dtype for at, array in contents.items()}
        inputs = [Info(dtypes.get(at)) for at in range(len(node.inputs))]
        key = _question(node, {}), tuple(inputs)
        if key not in self._sessions:
            self._sessions[key] = self._session(node, inputs, {})
        results = self._sessions[key].run({f"input{at}": array for at, array in contents.items()})
        return [results.get(f"output{at}") for at in range(len(node.outputs))]

    def _infer(self, node: ir.Node, inputs: Sequence[Info], contents: Contents) -> list[Info]:
        is_decided = contents.keys() >= set(shape_inputs(node))
        given = [info for info, value in zip(inputs, node.inputs, strict=True) if value]
        sources = [self._ask_onnx]
        if is_decided:
            sources.append(self._ask_library)
        if is_decided and all(info.is_tensor and info.has_shape for info in given):
            sources.append(self._ask_runtime)
        outputs, objection = [Info()] * len(node.outputs), None
        for ask in sources:
            try:
                answers = ask(node, inputs, contents)
            except Exception as error:  # Neither library has a narrower class for bad nodes.
                objection = objection or error
                continue
            if objection and ask != self._ask_runtime:
                continue  # Only a real run can overrule an objection.
            outputs = [ours.filled(theirs) for ours, theirs in zip(outputs, answers, strict=True)]
            pairs = zip(outputs, node.outputs, strict=True)
            if all(info.is_complete or not value.name for info, value in pairs):
                return outputs
        if objection and is_decided and all(info.is_complete for info in given):
            cause = " ".join(str(objection).split())
            raise InputError(
                f"the shapes do not fit together at {node.op_type} node {node.name or ''!r}: "
                f"{cause:.300}"
            )
        return outputs

    def _ask_onnx(self, node: ir.Node, inputs: Sequence[Info], contents: Contents) -> list[Info]:
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        except (KeyError, onnx.defs.SchemaError):
            return [Info()] * len(node.outputs)
        alone = _alone(node, inputs, contents)
        types = {f"input{at}": inputs[at].to_proto() for at, v in enumerate(node.inputs) if v}
        data = {f"input{at}": onnx.numpy_helper.from_array(a) for at, a in contents.items()}
        opsets = [onnx.helper.make_opsetid(*entry) for entry in self._opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(alone), types, data, opset_imports=opsets
            )
        except onnx.checker.ValidationError:
            # ONNX Runtime has operators of its own under ONNX's names, for older opsets.
            return [Info()] * len(node.outputs)
        return [from_proto(found[v.name]) if v.name in found else Info() for v in alone.outputs]

    def _ask_library(self, node: ir.Node, inputs: Sequence[Info], contents: Contents) -> list[Info]:
        alone = _alone(node, inputs, contents)
        infer_in_place(library.ShapeInferenceContext(self._opsets, policy="override"), alone)
        return [from_value(value) for value in alone.outputs]

    def _ask_runtime(self, node: ir.Node, inputs: Sequence[Info], contents: Contents) -> list[Info]:
        """Takes the shapes that loading the node gives, or else runs it on zeros."""
        # Either may fail because the operator exists only on a GPU, or in a plug-in.
        with suppress(InputError):
            outputs = self._session(node, inputs, contents).native.get_outputs()
            if all(
                output.shape and all(isinstance(n, int) for n in output.shape) for output in outputs
            ):
                found = {
                    output.name: Info(dtype_named(output.type), (*output.shape,))
                    for output in outputs
                }
                return [found.get(f"output{at}", Info()) for at in range(len(node.outputs))]
        results = [None] * len(node.outputs)
        if sum(info.num_bytes for info in inputs) < _MAX_TRIAL_BYTES:
            stand_ins = {at: zeros(inputs[at]) for at, value in enumerate(node.inputs) if value}
            with suppress(InputError):
                results = self.run(node, {**stand_ins, **contents})
        return [
            from_array(result) if isinstance(result, np.ndarray) else Info() for result in results
        ]

    def _session(self, node: ir.Node, inputs: Sequence[Info], stored: Contents) -> OrtSession:
        alone = _alone(node, inputs, stored)
        given = [value for value in alone.inputs if value]
        graph = ir.Graph(
            [value for value in given if value.const_value is None],
            [value for value in alone.outputs if value.name],
            nodes=[],
            initializers=[value for value in given if value.const_value is not None],
            opset_imports=self._opsets,
            name="node",
        )
        graph.append(alone)
        return kernel_session(serialised(ir.Model(graph, ir_version=self._ir_version)))


def infer_in_place(context: library.ShapeInferenceContext, node: ir.Node) -> None:
    """Lets the library annotate a node's outputs, if it knows the operator."""
    library.registry.collect()
    version = context.get_opset_version(node.domain)
    if infer := library.registry.get(node.domain, node.op_type, version):
        for value in filter(None, node.inputs):
            context.name_anonymous_dims(value)
        infer(context, node)


def _alone(node: ir.Node, inputs: Sequence[Info], contents: Contents) -> ir.Node:
    """A copy of the node outside its graph, whose tensors are called `inputN` and `outputN`."""
    operands: list[ir.Value | None] = []
    for at, (value, info) in enumerate(zip(node.inputs, inputs, strict=True)):
        tensor = ir.tensor(contents[at], name=f"input{at}") if at in contents else None
        operand = info.declare(ir.Value(name=f"input{at}", const_value=tensor), info.shape)
        operands.append(operand if value else None)
    results = [ir.Value(name=f"output{at}" if v.name else "") for at, v in enumerate(node.outputs)]
    attributes = node.attributes.values()
    return ir.Node(node.domain, node.op_type, operands, attributes, outputs=results, name=node.name)


def _question(node: ir.Node, contents: Contents) -> Hashable:
    """What two nodes have in common if they compute the same."""
    return (
        node.domain,
        node.op_type,
        tuple((name, _fingerprint(attr.value)) for name, attr in node.attributes.items()),
        tuple(value is None for value in node.inputs),
        tuple(not value.name for value in node.outputs),
        tuple((at, _fingerprint(array)) for at, array in contents.items()),
    )


def _fingerprint(content: Any) -> Hashable:
    if isinstance(content, np.ndarray):
        data = repr(content.tolist()) if content.dtype.hasobject else content.tobytes()
        return content.dtype, content.shape, data
    if isinstance(content, int | float | str | bytes):
        return content
    if isinstance(content, list | tuple):
        return tuple(map(_fingerprint, content))
    if isinstance(content, ir.serde.TensorProtoTensor) and content.size == 1:
        fingerprint: bytes = content.raw.SerializeToString()
        return fingerprint
    return id(content)


def _gather_block_quantized(context: library.ShapeInferenceContext, node: ir.Node) -> None:
    """The library lacks this operator, whose table is too large for a trial run."""
    table, indices, scales = library.check_inputs(node, "data", "indices", "scales")
    if table.shape is None or indices.shape is None:
        return
    axis = node.attributes.get_int("gather_axis", 0) % len(table.shape)
    dims = list(table.shape)
    if table.dtype is ir.DataType.UINT8:  # Several elements share a byte.
        dims[-1] *= 8 // node.attributes.get_int("bits", 4)
    dims[axis : axis + 1] = indices.shape
    context.set_shape_and_dtype(node.outputs[0], ir.Shape(dims), scales.dtype)


library.registry.register("com.microsoft", "GatherBlockQuantized")(_gather_block_quantized)
