"""Writes a placement into a model, for one stock ONNX Runtime session to follow."""

from pathlib import Path
from typing import Any

from shardplan.formats.files import dump_json, staged
from shardplan.formats.onnx.nodes import needs
from shardplan.formats.onnx.protobuf import save_model
from shardplan.formats.onnx.session import require_loadable
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Source
from shardplan.planners.placement.onnx.bindings import cache_bindings
from shardplan.planners.placement.onnx.placed import open_placed, placed_nodes

SETTING = "session.layer_assignment_settings"
CACHE_SUFFIX = ".cache.json"
_ORT_KINDS = ("cpu", "gpu", "npu", "fpga")


def write_annotated(
    source: Source, problem: PlacementProblem, placement: Placement, path: Path
) -> tuple[dict[str, str], dict[str, Any] | None, list[str]]:
    """Labels each node with its device, and saves the model.

    Returns the session settings, the cache bindings and notes for the user.
    """
    model, cluster = open_placed(source, problem), problem.cluster
    cache = cache_bindings(model, source, problem, placement)
    nodes = (node for _, node in placed_nodes(model, problem))
    labels = dict(zip(nodes, placement, strict=True))
    for branch in model.branches.values():
        for node in reversed(branch.order):
            if node not in labels:
                continue
            branch.originals.get(node, node).metadata_props["layer_ann"] = f"d{labels[node]}"
            for value in needs(node):
                if (producer := value.producer()) and branch.is_folded(producer):
                    labels[producer] = labels[node]
    # The CPU needs a rule too: a node without one goes to the first provider that takes it.
    rules: dict[str, list[str]] = {}
    for device in sorted(set(labels.values())):
        rules.setdefault(_selector(cluster, device), []).append(f"=d{device}")
    settings = {SETTING: ";".join(f"{name}({','.join(labels)})" for name, labels in rules.items())}
    model.ir.metadata_props.update(settings)
    with staged(path.absolute().parent, protect=model.files) as scratch:
        save_model(model.ir, scratch / path.name)
        notes = require_loadable([scratch / path.name], model.path)
        for suffix, document in ((".session.json", settings), (CACHE_SUFFIX, cache)):
            if document:
                dump_json((scratch / path.name).with_suffix(suffix), document)
    return settings, cache, notes


def _selector(cluster: Cluster, device: int) -> str:
    kind = cluster.devices[device].kind
    peers = [index for index, other in enumerate(cluster.devices) if other.kind == kind]
    if kind == "gpu" and len(peers) > 1:
        return f"gpu:{peers.index(device)}"
    return kind if kind in _ORT_KINDS else "accelerator"
