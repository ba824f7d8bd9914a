"""Matches ONNX Runtime's profile and statistics to a model's nodes, and says what is left over."""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.nodes import needs, subgraphs
from shardplan.formats.onnx.profile import Profile
from shardplan.formats.onnx.stats import row_name
from shardplan.model.errors import InputError, some_of
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.operators.timing import MeasuredTimes

_ADVICE = "`shardplan profile` records files that match"


def match_times(
    model: OnnxModel, profile: Profile, cluster: Cluster
) -> tuple[MeasuredTimes, list[str]]:
    """Seconds by device kind and node name, and notes on what is missing or unused."""
    times: dict[str, dict[str, float]] = defaultdict(dict)
    unmatched = []
    for node, position in model.positions.items():
        if record := profile.find(node.name, node.op_type, position):
            for kind in record.runs:
                times[kind][model.names[node]] = record.seconds(kind)
        elif not model.is_folded(node):
            unmatched.append(model.names[node])
    if not times:
        raise InputError(f"no event in the profile belongs to {model.path.name}; {_ADVICE}")
    note = f"{len(unmatched)} nodes are not in the profile, and are timed by the cost model"
    notes = [f"{note}: {some_of(unmatched)}"] if unmatched else []
    for kind in times.keys() - {device.kind for device in cluster.devices}:
        notes.append(f"the profile's {kind} times are unused: no device is of that kind")
    return dict(times), [*notes, *profile.notes]


def match_charges(model: OnnxModel, rows: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
    """Bytes by node name, and notes on the rows and nodes that found no partner.

    The rows of a subgraph go to its node, and those of a folded node to its first reader. If a
    folded node was charged for a weight that placed nodes read too, that part goes to their first.
    """
    unused = dict(rows)
    charges: dict[str, int] = {}
    deferred: dict[ir.Value, int] = {}
    visited: set[ir.Node] = set()
    unmatched = []
    for branch in model.branches.values():
        for node in branch.order:
            inner = [step for body in subgraphs(node) for step in body.all_nodes()]
            keys = [_row_name(branch.originals.get(step, step)) for step in (node, *inner)]
            found = [rows[key] for key in keys if key in rows]
            for key in keys:
                unused.pop(key, None)
            charge = sum(found) + sum(deferred.pop(value, 0) for value in needs(node))
            if branch.is_folded(node):
                for weight in filter(ir.Value.is_initializer, needs(node)):
                    size = weight.const_value.nbytes if weight.const_value is not None else 0
                    readers = set(weight.consumers())
                    is_first = readers.isdisjoint(visited)
                    if is_first and size <= charge and not all(map(branch.is_folded, readers)):
                        deferred[weight] = size
                        charge -= size
                deferred[node.outputs[0]] = charge
            elif found:
                charges[branch.names[node]] = charge
            else:
                unmatched.append(branch.names[node])
            visited.add(node)
    if not charges:
        raise InputError(f"no row of the statistics belongs to {model.path.name}; {_ADVICE}")
    notes = []
    if unused:
        notes.append(f"{len(unused)} rows of the statistics match no node: {some_of(unused)}")
    if unmatched:
        notes.append(
            f"{len(unmatched)} nodes have no row in the statistics, and are charged an estimate "
            f"where ONNX Runtime would charge nothing: {some_of(unmatched)}"
        )
    return charges, notes


def _row_name(node: ir.Node) -> str:
    tensors = [(value.name or "") if value else "" for value in (*node.inputs, *node.outputs)]
    return row_name(node.name, node.op_type, tensors)
