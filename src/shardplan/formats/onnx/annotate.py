"""Writes a placement into a model, for one stock ONNX Runtime session to follow."""

from pathlib import Path
from typing import Any

from shardplan.formats.files import dump_json, staged
from shardplan.formats.onnx.bindings import cache_bindings
from shardplan.formats.onnx.model import OnnxModel, needs, save_model
from shardplan.model.cluster import Cluster
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Source

SETTING = "session.layer_assignment_settings"
CACHE_SUFFIX = ".cache.json"
_ORT_KINDS = ("cpu", "gpu", "npu", "fpga")


def write_annotated(
    source: Source, problem: PlacementProblem, placement: Placement, path: Path
) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Labels each node with its device. Saves and returns the settings and the cache bindings."""
    model, cluster = OnnxModel(source.path), problem.cluster
    model.require_weights()
    cache = cache_bindings(model, source, problem, placement)
    labels = dict(zip(model.placed_nodes(problem), placement, strict=True))
    for node in reversed(model.order):
        for value in needs(node):
            if (producer := value.producer()) and model.is_folded(producer) and node in labels:
                labels[producer] = labels[node]
    for node, device in labels.items():
        node.metadata_props["layer_ann"] = f"d{device}"
    # The CPU needs a rule too: a node without one goes to the first provider that takes it.
    rules: dict[str, list[str]] = {}
    for device in sorted(set(labels.values())):
        rules.setdefault(_selector(cluster, device), []).append(f"=d{device}")
    settings = {SETTING: ";".join(f"{name}({','.join(own)})" for name, own in rules.items())}
    model.ir.metadata_props.update(settings)
    with staged(path.absolute().parent, protect=model.files) as scratch:
        save_model(model.ir, scratch / path.name)
        for suffix, document in ((".session.json", settings), (CACHE_SUFFIX, cache)):
            if document:
                dump_json((scratch / path.name).with_suffix(suffix), document)
    return settings, cache


def _selector(cluster: Cluster, device: int) -> str:
    kind = cluster.devices[device].kind
    peers = [index for index, other in enumerate(cluster.devices) if other.kind == kind]
    if kind == "gpu" and len(peers) > 1:
        return f"gpu:{peers.index(device)}"
    return kind if kind in _ORT_KINDS else "accelerator"
