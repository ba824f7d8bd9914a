"""Plans and runs each of ONNX's own node tests that stock ONNX Runtime passes.

usage: python experiments/onnx_node_tests.py [PATTERN]

Each model is placed, cut in half, and sharded. It passes if the plan's outputs are the test's and
no output is planned smaller than it is. A refusal is right only if it names a tensor whose shape
depends on input values. The exit status is 1 if there is any other outcome.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import shardplan
from shardplan.formats.onnx.session import OrtSession

PASSED, REFUSED = "passed", "refused by name"


def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if value is None else np.asarray(value)


def agree(actual, expected):
    if isinstance(expected, list):
        is_alike = isinstance(actual, list) and len(actual) == len(expected)
        return is_alike and all(map(agree, actual, expected))
    if expected is None or actual is None:
        return actual is expected
    if expected.shape != np.shape(actual):
        return False
    if expected.dtype.kind in "OSU":
        return np.array_equal(actual.astype(str), expected.astype(str))
    share = 1e-3 if expected.itemsize >= 4 else 1e-2
    left, right = actual.astype(np.float64), expected.astype(np.float64)
    return np.allclose(left, right, share, share / 100, equal_nan=True)


def prepared(test, folder):
    """The model's file, its inputs and its outputs, or None unless ONNX Runtime gives those."""
    path = Path(folder, f"{test.name}.onnx")
    onnx.save(test.model, path)
    graph = test.model.graph
    inputs, outputs = (
        {value.name: plain(data) for value, data in zip(values, side, strict=False)}
        for values, side in zip((graph.input, graph.output), test.data_sets[0], strict=True)
    )
    with suppress(shardplan.InputError):
        made = OrtSession(path).run(inputs)
        if all(agree(made[name], array) for name, array in outputs.items()):
            return path, inputs, outputs
    return None


def dims_of(path, inputs):
    dims = {}
    for value in onnx.load(path).graph.input:
        type, data = value.type, inputs.get(value.name)
        while type.WhichOneof("value") in ("optional_type", "sequence_type"):
            if type.HasField("sequence_type") and data is not None:
                data = data[0] if data else None
            type = getattr(type, type.WhichOneof("value")).elem_type
        for axis, dim in enumerate(type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                size = 1 if data is None else data.shape[axis]
                dims[dim.dim_param or f"{value.name}:{axis}"] = size
    return dims


def cut_in_half(path, dims):
    result = shardplan.place(path, cluster="2xh100", dims=dims, method="ort-greedy")
    problem = result.problem
    firsts = (problem.groups[group][0] for group in problem.group_of)
    return replace(result, plan=tuple(int(2 * node >= problem.num_nodes) for node in firsts))


def sharded(path, dims):
    """Launches take no time on this cluster, so that even a tiny operator is worth splitting."""
    devices = [
        shardplan.Device(name, flops={"float32": 1e6}, memory_bandwidth=1e6) for name in "ab"
    ]
    cluster = shardplan.Cluster(tuple(devices))
    return shardplan.shard(path, cluster=cluster, dims=dims, method="greedy")


def planned_bytes(result):
    if result.planner != "placement":
        return {name: value.num_bytes for name, value in result.problem.flow.graph.values.items()}
    sizes = zip(result.problem.tensors, result.problem.workloads[0].sizes, strict=True)
    return {tensor.name: size for tensor, size in sizes if size}


def outcome(planner, path, inputs, outputs):
    try:
        result = planner(path, dims_of(path, inputs))
    except shardplan.InputError as error:
        is_named = "does not follow from the input shapes" in str(error)
        return REFUSED if is_named else f"refused: {error}"
    report = shardplan.run(result, inputs=inputs)
    if not report.matches or not all(agree(report.outputs[n], a) for n, a in outputs.items()):
        return "wrong output"
    sizes = planned_bytes(result)
    for name, array in outputs.items():
        is_whole_bytes = isinstance(array, np.ndarray) and array.dtype.kind in "fiub"
        if is_whole_bytes and sizes.get(name, np.inf) < array.nbytes:
            return f"{name} is planned too small"
    return PASSED


def main(pattern=""):
    counts = {planner.__name__: Counter() for planner in (cut_in_half, sharded)}
    with tempfile.TemporaryDirectory() as folder:
        for test in node_tests():
            if re.search(pattern, test.name) and (case := prepared(test, folder)):
                for planner in (cut_in_half, sharded):
                    try:
                        verdict = outcome(planner, *case)
                    except Exception as error:
                        verdict = f"failed: {error!r}"
                    counts[planner.__name__][verdict.partition(":")[0]] += 1
                    if verdict != PASSED:
                        print(f"{test.name} {planner.__name__}: {verdict:.400}", flush=True)
    for name, verdicts in counts.items():
        print(f"{name}: {verdicts.total()} tests, {dict(verdicts)}")
    return any(verdicts.keys() - {PASSED, REFUSED} for verdicts in counts.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
