"""Writes a placement into a model, for one stock ONNX Runtime session to follow."""

from collections.abc import Mapping
from pathlib import Path

from shardplan.formats.files import format_json, staged
from shardplan.formats.onnx.model import OnnxModel, needs, save_model
from shardplan.model.cluster import Cluster

SETTING = "session.layer_assignment_settings"
_ORT_KINDS = ("cpu", "gpu", "npu", "fpga")


def write_annotated(
    model_path: Path, cluster: Cluster, homes: Mapping[str, int], path: Path
) -> dict[str, str]:
    """Labels each node with its device. Returns the session settings, which are saved beside it."""
    model = OnnxModel(model_path)
    model.require_weights()
    labels = {node: homes[name] for node, name in model.names.items() if name in homes}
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
        settings_file = (scratch / path.name).with_suffix(".session.json")
        settings_file.write_text(format_json(settings) + "\n", encoding="utf-8")
    return settings


def _selector(cluster: Cluster, device: int) -> str:
    kind = cluster.devices[device].kind
    peers = [index for index, other in enumerate(cluster.devices) if other.kind == kind]
    if kind == "gpu" and len(peers) > 1:
        return f"gpu:{peers.index(device)}"
    return kind if kind in _ORT_KINDS else "accelerator"
