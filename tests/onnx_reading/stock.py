"""Uses exports as someone with only stock ONNX Runtime would."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime as ort

import shardplan
from shardplan.runtime.compare import compare


def run_stock(file, tensors):
    session = ort.InferenceSession(file)
    feeds = {value.name: tensors[value.name] for value in session.get_inputs()}
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def run_parts(folder, inputs):
    """The model's outputs, from the parts that the manifest lists for these inputs."""
    manifest, tensors = json.loads((folder / "manifest.json").read_text()), dict(inputs)
    for part in manifest["parts"]:
        if all(np.all(inputs[name] == value) for name, value in part.get("when", {}).items()):
            tensors |= run_stock(folder / part["file"], tensors)
    return {name: tensors[name] for name in manifest["outputs"]}


def assert_parts_match(result, folder, *feeds):
    assert not shardplan.export(result, "onnx", folder)[1:]
    for inputs in feeds:
        assert compare(run_parts(folder, inputs), run_stock(result.source.path, inputs))[0]


def alternating(result, every):
    """The same result with a plan that changes device every few nodes, but keeps caches whole."""
    problem = result.problem
    firsts = (problem.groups[group][0] for group in problem.group_of)
    return replace(result, plan=tuple(node // every % problem.num_devices for node in firsts))
