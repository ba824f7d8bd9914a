"""A merged decoder: one `If` around two whole models, for the first token and for later ones."""

import onnx_ir as ir

from shardplan.formats.onnx.nodes import needs, subgraphs

_BRANCHES = {True: "then_branch", False: "else_branch"}


def branch_suffix(taken: bool) -> str:
    """What is added to the names of the nodes in one branch of a merged decoder."""
    return "@then" if taken else "@else"


def find_switch(graph: ir.Graph) -> ir.Node | None:
    """The `If` on an input of the model that holds most of its nodes, if there is one."""
    for node in graph:
        if node.op_type != "If" or node.attributes.keys() != set(_BRANCHES.values()):
            continue
        bodies = subgraphs(node)
        is_whole = [len(body.outputs) for body in bodies] == [len(node.outputs)] * 2
        flag = node.inputs[0] if node.inputs else None
        is_on_input = flag is not None and flag.is_graph_input() and not flag.is_initializer()
        if is_whole and is_on_input and sum(map(len, bodies)) > len(graph):
            return node
    return None


def take_branch(graph: ir.Graph, taken: bool) -> None:
    """Replaces the switch by the nodes of one of its branches."""
    switch = find_switch(graph)
    assert switch is not None
    body = switch.attributes[_BRANCHES[taken]].as_graph()
    for attribute in _BRANCHES.values():
        del switch.attributes[attribute]
    nodes, results, weights = list(body), list(body.outputs), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    _rename_own_weights(nodes, weights, graph, branch_suffix(taken))
    for weight in weights:
        graph.register_initializer(weight)
    unclaimed = {value for node in nodes for value in node.outputs}
    for position, result in enumerate(results):
        # Each output takes over a name, so it must be a tensor of its own.
        if result not in unclaimed:
            nodes.append(ir.node("Identity", [result]))
            results[position] = nodes[-1].outputs[0]
        unclaimed.discard(result)
    ir.convenience.replace_nodes_and_values(graph, switch, [switch], nodes, switch.outputs, results)


def _rename_own_weights(
    nodes: list[ir.Node], weights: list[ir.Value], outer: ir.Graph, suffix: str
) -> None:
    """Makes a weight's name mean the same data in both branches, so that it can count once."""
    shared, in_branch = set(outer.initializers.values()), set(weights)
    for node in nodes:
        given = set(needs(node))
        if given and given <= shared:
            shared.update(node.outputs)
        elif all(value in shared or value in in_branch for value in given):
            in_branch.update(node.outputs)
    for value in in_branch:
        if value.name:
            value.name += suffix
