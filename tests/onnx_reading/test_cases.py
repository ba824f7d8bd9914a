"""Small models, each of which stands for a kind of model that is easy to misread."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import shardplan
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.session import OrtSession
from shardplan.runtime.inputs import make_inputs
from tests.onnx_reading.stock import alternating, assert_parts_match

CASES = Path(__file__).with_name("cases")
NAMES = sorted(path.stem for path in CASES.glob("*.onnx") if ".twin" not in path.name)
SAME_AS_TWIN = ["local_function", "split_run_time_sizes", "scan_axis_1"]
FUSED = sorted({path.name.split(".")[0] for path in CASES.glob("*.twin.onnx")} - set(SAME_AS_TWIN))
NARROW = ["cut_bfloat16", "cut_float8", "cut_int4"]
DIMS = {
    "dim_sum": {"past": 12, "seq": 4},
    "dim_floor": {"h": 9},
    "dim_question_marks": {"x:0": 1, "x:2": 16, "x:3": 32},
    "torch_expand": {"batch": 2},
    "if_merged_decoder": {"n": 2, "m": 30},
}


def plan(planner, name, **options):
    options = {"cluster": "2xh100", "dims": DIMS.get(name), "method": "greedy", **options}
    return planner(CASES / f"{name}.onnx", **options)


def inputs_of(name):
    file = CASES / f"{name}.npz"
    given = dict(np.load(file)) if file.exists() else None
    return make_inputs(OnnxModel(CASES / f"{name}.onnx"), DIMS.get(name, {}), given, seed=0)


@pytest.mark.parametrize("name", NAMES)
def test_cut_anywhere_it_runs_and_no_tensor_is_planned_too_small(name, tmp_path):
    result, inputs = alternating(plan(shardplan.place, name), 1), inputs_of(name)
    report = shardplan.run(result, inputs=inputs, outputs=tmp_path / "outputs.npz")
    assert report.matches
    assert dict(np.load(tmp_path / "outputs.npz")).keys() == report.outputs.keys()
    sizes = zip(result.problem.tensors, result.problem.workloads[0].sizes, strict=True)
    for tensor, size in sizes:
        assert size >= getattr(report.outputs.get(tensor.name), "nbytes", 0)
    if name not in NARROW:
        assert_parts_match(result, tmp_path, inputs)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("backend", ["sim", "mpi"])
def test_narrow_dtypes_cross_a_cut(name, backend):
    report = shardplan.run(alternating(plan(shardplan.place, name), 1), backend=backend)
    assert report.matches
    assert report.collectives["send"] > 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["greedy", "replicated"])
def test_sharded_it_runs(name, method, tmp_path):
    result = plan(shardplan.shard, name, method=method, cluster=CASES / "arithmetic.toml")
    shardplan.save(result, tmp_path / "plan.json")
    assert shardplan.run(tmp_path / "plan.json", inputs=inputs_of(name)).matches
    assert len(shardplan.export(result, "onnx", tmp_path / "parts")) == 1


@pytest.mark.parametrize("name", SAME_AS_TWIN + FUSED)
@pytest.mark.parametrize(
    ("planner", "method"), [(shardplan.place, "greedy"), (shardplan.shard, "replicated")]
)
def test_it_costs_what_its_plain_twin_costs(name, planner, method):
    result, twin = (
        plan(planner, own, cluster=CASES / "arithmetic.toml", method=method)
        for own in (name, f"{name}.twin")
    )
    low, high = (0.95, 1.05) if name in SAME_AS_TWIN else (0.67, 1.5)
    assert low <= result.objective / twin.objective <= high
    assert result.details["fallback_operators"] == []


@pytest.mark.parametrize("planner", [shardplan.place, shardplan.shard])
def test_a_guessed_price_is_listed_with_its_share(planner):
    result = plan(planner, "shard_unpriced")
    assert result.details["fallback_operators"] == ["Det"]
    assert 0 < result.details["fallback_share"] < 1
    assert any("Det (1 of" in note for note in result.notes)


def weights_after_folding(part):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(part.with_suffix(".folded"))
    ort.InferenceSession(part, options)
    weights = onnx.load(options.optimized_model_filepath, format="protobuf").graph.initializer
    return sum(onnx.numpy_helper.to_array(weight).nbytes for weight in weights)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tied_transpose", {"memory": 100_000}),
        (
            "stats_shared_weight",
            {
                "memory": 60_000,
                "cluster": "3xh100",
                "stats": CASES / "stats_shared_weight.stats.csv",
            },
        ),
    ],
)
def test_the_weights_that_a_device_really_holds_fit(name, options, tmp_path):
    result = plan(shardplan.place, name, method="auto", **options)
    shardplan.export(result, "onnx", tmp_path)
    parts = json.loads((tmp_path / "manifest.json").read_text())["parts"]
    for device, planned in result.evaluation.memory.items():
        own = [tmp_path / part["file"] for part in parts if part["device"] == device]
        assert max(map(weights_after_folding, own), default=0) <= planned <= options["memory"]


def test_sharding_counts_the_transposed_copy_of_a_tied_weight():
    result = plan(shardplan.shard, "tied_transpose", method="replicated")
    assert result.evaluation.memory["h100:0"] > 3 * 40_000


def test_seeded_dropout_is_not_split_and_draws_as_a_first_run():
    inputs = inputs_of("dropout_training")
    result = plan(shardplan.shard, "dropout_training", cluster=CASES / "arithmetic.toml")
    expected = OrtSession(CASES / "dropout_training.onnx").run(inputs)["y"]
    for _ in range(2):
        np.testing.assert_allclose(
            shardplan.run(result, inputs=inputs).outputs["y"], expected, 1e-4, 1e-5
        )


def test_either_branch_runs_and_the_larger_has_room():
    result, inputs = plan(shardplan.place, "if_merged_decoder"), inputs_of("if_merged_decoder")
    assert 32 * 16 * 4 in result.problem.workloads[0].sizes
    for taken, rows in ((True, 32), (False, 2)):
        for own in (result, plan(shardplan.shard, "if_merged_decoder")):
            report = shardplan.run(own, inputs=inputs | {"use_cache_branch": np.array([taken])})
            assert (report.matches, report.outputs["y"].shape[1]) == (True, rows)


def test_maps_come_back_as_dicts():
    outputs = shardplan.run(alternating(plan(shardplan.place, "zipmap"), 1)).outputs
    assert [list(row) for row in outputs["probabilities"]] == [[0, 1, 2]] * 5
