"""An ONNX file's structure: its nodes' names and order, and which values are weights."""

import logging
import re
from collections import Counter
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from shardplan.formats.files import reading
from shardplan.formats.onnx.external import (
    initializers,
    link_external_data,
    replace_in_attributes,
)
from shardplan.model.errors import InputError, some_of
from shardplan.model.placement.problem import PlacementProblem

MAX_NODES = 200_000
_MAX_MODEL_BYTES = 2**31
"""The most that protobuf reads. Larger models keep their weights in other files."""

_VIEWS = frozenset({"Transpose", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})
_INLINE_LIMIT = 2**30
_CACHE_WORD = re.compile(r"(past|present)(_key_values?)?")
_CACHE_INPUTS = {"GroupQueryAttention": slice(3, 5), "MultiHeadAttention": slice(6, 8)}

# The library warns of broken graphs and carries on. `OnnxModel` refuses them with one message.
logging.getLogger("onnx_ir.serde").addHandler(logging.NullHandler())


class OnnxModel:
    """A model opened without reading its external data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.ir = _load(path)
            self._external = link_external_data(self.ir, path)
            self._check()

    def copy(self) -> "OnnxModel":
        """A model with the same weights, whose shapes can be set without changing this one's."""
        twin = OnnxModel.__new__(OnnxModel)
        twin.path, twin.ir, twin._external = self.path, self.ir.clone(), self._external
        return twin

    @property
    def graph(self) -> ir.Graph:
        return self.ir.graph

    @property
    def inputs(self) -> list[ir.Value]:
        """The inputs that a caller must feed. Old models list their initializers here too."""
        return [value for value in self.graph.inputs if not value.is_initializer()]

    @cached_property
    def names(self) -> dict[ir.Node, str]:
        """A unique name per node: its own or, failing that, one made from its first output."""
        counts = Counter(node.name for node in self.graph)
        return {
            node: node.name
            if node.name and counts[node.name] == 1
            else f"{node.name or node.op_type}:{next((v.name for v in node.outputs if v.name), '')}"
            for node in self.graph
        }

    @cached_property
    def order(self) -> list[ir.Node]:
        """The order in which ONNX Runtime partitions and runs nodes, after the Constant nodes.

        It searches depth first from the nodes without consumers, later nodes in the file first.
        """
        number = positions(self.graph)
        feeders = {
            node: sorted(
                {p for v in needs(node) if (p := v.producer()) in number}, key=number.__getitem__
            )
            for node in number
        }
        consumed = {feeder for own in feeders.values() for feeder in own}
        stack = [(node, False) for node in number if node not in consumed]
        order = [node for node in self.graph if node not in number]
        visited = set()
        while stack:
            node, expanded = stack.pop()
            if expanded:
                order.append(node)
            elif node not in visited:
                visited.add(node)
                stack += [(node, True), *((feeder, False) for feeder in feeders[node])]
        return order

    @cached_property
    def storage(self) -> dict[ir.Value, str]:
        """For each weight or view of a weight, the name of the tensor that is stored."""
        storage = {value: name for name, value in self.graph.initializers.items()}
        for node in self.order:
            given = [value for value in node.inputs if value is not None]
            if node.domain or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
                continue
            if all(value in storage for value in given):
                if node.op_type in ("Constant", "ConstantOfShape"):
                    storage[node.outputs[0]] = str(node.outputs[0].name)
                elif node.op_type in _VIEWS and given:
                    storage[node.outputs[0]] = storage[given[0]]
        return storage

    @cached_property
    def caches(self) -> dict[ir.Value, ir.Value]:
        """Each past input with its present output, paired by name or by an attention node."""
        presents = {
            _CACHE_WORD.sub("past", str(value.name)): value
            for value in self.graph.outputs
            if "present" in str(value.name) and value.producer()
        }
        inputs = self.inputs
        pairs = {
            value: presents[name]
            for value in inputs
            if (name := _CACHE_WORD.sub("past", str(value.name))) in presents
        }
        for node in self.graph:
            pasts = node.inputs[_CACHE_INPUTS.get(node.op_type, slice(0))]
            for past, present in zip(pasts, node.outputs[1:], strict=False):
                if past in inputs and present.is_graph_output():
                    pairs[past] = present
        return pairs

    def placed_nodes(self, problem: PlacementProblem) -> list[ir.Node]:
        """The nodes of a problem that was made from this model, in its order."""
        nodes = {name: node for node, name in self.names.items()}
        if unknown := [node.name for node in problem.nodes if node.name not in nodes]:
            raise InputError(f"{self.path} has no node {unknown[0]!r}")
        return [nodes[node.name] for node in problem.nodes]

    def is_folded(self, node: ir.Node) -> bool:
        return any(value in self.storage for value in node.outputs)

    @property
    def files(self) -> list[Path]:
        """The model's file, then its external data files."""
        return [self.path, *sorted({Path(tensor.path) for tensor in self._external})]

    def require_weights(self) -> None:
        """Raises unless the external data is there, and long enough."""
        if missing := [file for file in self.files if not file.is_file()]:
            raise InputError(
                f"{self.path}: its weights are needed, but {some_of(missing)} is missing"
            )
        for tensor in self._external:
            if Path(tensor.path).stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise InputError(f"{tensor.path} is truncated: it lacks weight {tensor.name!r}")

    def _check(self) -> None:
        if not len(self.graph) or not self.graph.outputs or not self.graph.opset_imports:
            raise InputError("not an ONNX model, or a truncated one: it has no graph or no opset")
        known = {*self.graph.inputs, *self.graph.initializers.values()}
        for node in self.order:
            for value in set(needs(node)) - known:
                cause = "on a cycle" if value.producer() else "never produced"
                raise InputError(
                    f"node {self.names[node]!r} reads {value.name!r}, which is {cause}"
                )
            known.update(node.outputs)
        if len(self.order) < len(self.graph):
            raise InputError("the graph has a cycle")
        for value in set(self.graph.outputs) - known:
            raise InputError(f"output {value.name!r} is never produced")
        names = Counter(value.name for value in known if value.name)
        for name in (name for name, count in names.items() if count > 1):
            raise InputError(f"two tensors are named {name!r}")


def _load(path: Path) -> ir.Model:
    if path.stat().st_size >= _MAX_MODEL_BYTES:
        raise InputError("larger than ONNX's limit of 2 GiB; save its weights as external data")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError("not an ONNX model, or a truncated one") from error
    if len(proto.graph.node) > MAX_NODES:
        raise InputError(f"a model may have {MAX_NODES:,} nodes, not {len(proto.graph.node):,}")
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"not a valid ONNX model: {cause!s:.200}") from error


def positions(graph: ir.Graph) -> dict[ir.Node, int]:
    """ONNX Runtime's node indices: file order without the Constant nodes."""
    return {node: i for i, node in enumerate(n for n in graph if n.op_type != "Constant")}


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.values()
    return [attr.as_graph() for attr in attributes if attr.type is ir.AttributeType.GRAPH]


def captures(node: ir.Node) -> list[ir.Value]:
    """The values that a node's subgraphs take from outside."""
    found: dict[ir.Value, None] = {}
    for body in subgraphs(node):
        local = {*body.inputs, *body.initializers.values(), *(v for n in body for v in n.outputs)}
        used = [*(value for inner in body for value in needs(inner)), *body.outputs]
        found |= dict.fromkeys(value for value in used if value not in local)
    return list(found)


def needs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None] + captures(node)


def model_file(output: Path) -> Path:
    """Where one model is exported: an output that is not named .onnx is a folder."""
    return output if output.suffix.lower() == ".onnx" else output / "model.onnx"


def save_model(model: ir.Model, path: Path) -> None:
    """Saves a model, with a data file beside it if its weights are external or large."""
    replace_in_attributes(model, lambda tensor: ir.tensor(tensor.numpy().copy(), name=tensor.name))
    tensors = [value.const_value for value in initializers(model) if value.const_value is not None]
    large = sum(tensor.nbytes for tensor in tensors) > _INLINE_LIMIT
    external = large or any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if external else None)
