"""A recorded run stands for its inputs as they are, and for a solve that ended in order."""

import json

import numpy as np
import onnx
import pytest

import shardplan
from shardplan.batch.references import files_behind
from shardplan.batch.suite import read_suite
from tests.conftest import EXAMPLES


def write_safetensors(folder, size):
    header = json.dumps({"w": {"dtype": "F16", "shape": [size], "data_offsets": [0, 2 * size]}})
    content = len(header).to_bytes(8, "little") + header.encode() + bytes(2 * size)
    (folder / "model-1.safetensors").write_bytes(content)
    layouts = {end: {"mesh": {"x": 2}, "rules": {"*": []}} for end in ("source", "target")}
    (folder / "input.json").write_text(json.dumps({"arrays": "model-*.safetensors", **layouts}))


def write_external_data(folder, value, location="weights.bin"):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([value, 0]), "w"))
    (folder / location).unlink(missing_ok=True)
    onnx.save(
        model,
        folder / "input.onnx",
        save_as_external_data=True,
        location=location,
        size_threshold=0,
    )


@pytest.mark.parametrize("write", [write_safetensors, write_external_data])
def test_a_run_is_known_by_the_files_that_its_input_refers_to(write, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('command = "place"\ninputs = ["*/input.*"]\nmethods = ["greedy"]')

    def keys(*sizes):
        for name, size in zip("ab", sizes, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            write(tmp_path / name, size)
        return [run.key for run in read_suite(suite, None).runs]

    small, large = keys(4, 8)
    assert small != large
    assert keys(8, 4) == [large, small]


def test_external_data_may_have_a_long_name(tmp_path):
    write_external_data(tmp_path, 1, name := "w" * 200)
    assert files_behind(tmp_path / "input.onnx") == [tmp_path / name]


def test_a_dead_solver_is_a_failed_run_and_text_stays_text(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os; from shardplan.solvers.core.exact import BACKENDS\n"
        "BACKENDS['cpsat'] = lambda request: os.kill(os.getpid(), 9)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    inputs = ", ".join(
        f'{{ path = "{EXAMPLES}/problem.json", label = "{label}", options = {{ time_limit = {n} }},'
        f' attributes = {{ release = "{label}", size = {n} }} }}'
        for n, label in ((20, "1.10"), (21, "1.1"))
    )
    suite = tmp_path / "suite.toml"
    suite.write_text(
        f'command = "place"\ninputs = [{inputs}]\nmethods = ["cpsat"]\n'
        "options = { warm_start = false, workers = 1 }"
    )
    assert shardplan.run_batch(suite, tmp_path / "out").statuses == {"crash": 2}
    assert len(shardplan.run_batch(suite, tmp_path / "out", retry=True, dry_run=True).pending) == 2
    for results in map(shardplan.read_results, (tmp_path / "out", tmp_path / "out/results.csv")):
        assert results["release"].tolist() == results["input"].tolist() == ["1.10", "1.1"]
        assert results["size"].tolist() == [20, 21]
        assert results["reason"][0] == "the solver died with status -9"


def test_too_large_a_graph_is_refused_at_once():
    with pytest.raises(shardplan.InputError, match="1,000,000"):
        shardplan.generate_graph(10**7)
