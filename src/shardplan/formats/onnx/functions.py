"""A model's local functions, whose calls are replaced by their bodies."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from shardplan.formats.onnx.nodes import unique_names
from shardplan.model.errors import InputError


def inline_functions(model: ir.Model, kept_calls: Collection[str]) -> None:
    """Inlines every function but those in `kept_calls`, by a call's name or as `domain.Name`."""
    if not model.functions:
        return
    names = unique_names(model.graph)
    kept = {
        node.op_identifier()
        for node, name in names.items()
        if name in kept_calls or f"{node.domain}.{node.op_type}" in kept_calls
    }
    try:
        for function in model.functions.values():
            function.sort()
            # ONNX allows another version only where the operators mean the same.
            for domain in function.opset_imports.keys() & model.opset_imports.keys():
                function.opset_imports[domain] = model.opset_imports[domain]
            for node in function:
                node.name = node.name or f"{function.name}/{node.op_type}"
        InlinePass(lambda function: function.identifier() not in kept)(model)
    except (ValueError, RuntimeError, LookupError) as error:
        raise InputError(f"its local functions cannot be read: {error}") from error


def body_of_call(model: ir.Model, call: ir.Node) -> ir.Graph:
    """What a call computes, as a graph with one input and output for each of the call's."""
    inputs = [ir.Value(name=f"{call.name}:input{i}") for i in range(len(call.inputs))]
    node = ir.Node(
        call.domain,
        call.op_type,
        [inner if outer else None for inner, outer in zip(inputs, call.inputs, strict=True)],
        call.attributes.values(),
        overload=call.overload,
        num_outputs=len(call.outputs),
    )
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports=dict(model.opset_imports))
    functions = [function.clone() for function in model.functions.values()]
    inline_functions(ir.Model(graph, ir_version=model.ir_version, functions=functions), ())
    return graph
