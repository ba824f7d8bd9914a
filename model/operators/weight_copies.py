"""The copies that ONNX Runtime makes of a weight that is read in several arrangements."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from shardplan.model.operators.graph import Graph, Operator


def with_weight_copies(graph: Graph) -> Graph:
    """Stores each arrangement of a weight on its own, if several of them are read.

    ONNX Runtime folds `Transpose(W)` into a new tensor when it loads a model. It drops `W` if
    nothing else reads it, so only a weight such as a tied embedding takes more memory for that.
    """
    arrangements = _arrangements(graph)
    read: dict[str, set[Hashable]] = defaultdict(set)
    for operator in graph.operators:
        for name in () if operator.folded else operator.reads:
            if storage := graph.values[name].storage:
                read[storage].add(arrangements.get(name, storage))
    values, operators = dict(graph.values), []
    copies: dict[Hashable, str] = {}
    for operator in graph.operators:
        view = operator.outputs[0] if operator.outputs else ""
        storage = values[view].storage if view in arrangements else None
        if storage and len(read[storage]) > 1 and arrangements[view] in read[storage] - {storage}:
            first = copies.setdefault(arrangements[view], view)
            values[view] = replace(values[view], storage=first)
            if first != view:
                operator = Operator(operator.name, "Identity", (first,), (view,), folded=True)
        operators.append(operator)
    return replace(graph, operators=tuple(operators), values=values)


def _arrangements(graph: Graph) -> dict[str, Hashable]:
    """For each view of a weight, a key that it shares with the views that equal it."""
    keys: dict[str, Hashable] = {}
    for operator in graph.operators:
        if not operator.folded or not operator.inputs or not operator.writes:
            continue
        view = graph.values[operator.writes[0]]
        if view.storage != view.name:
            source = keys.get(operator.inputs[0], operator.inputs[0])
            step = operator.op_type, operator.attributes.get("perm"), view.shape
            keys[view.name] = source if operator.op_type == "Identity" else (source, step)
    return keys
