"""An ONNX file's structure: its nodes' names and order, and which values are weights."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath

import onnx_ir as ir
from google.protobuf.message import DecodeError

from shardplan.formats.files import reading
from shardplan.model.errors import InputError, some_of

_VIEWS = frozenset({"Transpose", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})
_INLINE_LIMIT = 2**30


class OnnxModel:
    """A model opened without reading its external data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            try:
                self.ir = ir.load(path, format="protobuf")
            except (DecodeError, ir.serde.SerdeError) as error:
                raise InputError("not an ONNX model, or a truncated one") from error
            self._check()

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

    def is_folded(self, node: ir.Node) -> bool:
        return any(value in self.storage for value in node.outputs)

    def external_tensors(self) -> Iterator[tuple[ir.Value, ir.ExternalTensor]]:
        for graph in self.ir.graphs():
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    yield value, value.const_value

    @property
    def files(self) -> list[Path]:
        """The model's file, then its external data files."""
        return [self.path, *sorted({Path(tensor.path) for _, tensor in self.external_tensors()})]

    def require_weights(self) -> None:
        """Raises unless the external data is there, and long enough."""
        if missing := [file for file in self.files if not file.is_file()]:
            raise InputError(
                f"{self.path}: its weights are needed, but {some_of(missing)} is missing"
            )
        for _, tensor in self.external_tensors():
            if Path(tensor.path).stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise InputError(f"{tensor.path} is truncated: it lacks weight {tensor.name!r}")

    def _check(self) -> None:
        if not len(self.graph) or not self.graph.outputs or not self.graph.opset_imports:
            raise InputError("not an ONNX model, or a truncated one: it has no graph or no opset")
        for _, tensor in self.external_tensors():
            location = PureWindowsPath(tensor.location)  # It knows both kinds of separator.
            if location.anchor or ".." in location.parts:
                raise InputError(f"weight {tensor.name!r} lies outside the model's folder")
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


def save_model(model: ir.Model, path: Path) -> None:
    """Saves a model, with a data file beside it if its weights are external or large."""
    tensors = [
        v.const_value
        for g in model.graphs()
        for v in g.initializers.values()
        if v.const_value is not None
    ]
    large = sum(tensor.nbytes for tensor in tensors) > _INLINE_LIMIT
    external = large or any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if external else None)
