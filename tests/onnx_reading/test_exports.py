"""Models as Hugging Face's and torch's exporters write them."""

import json

import numpy as np
import onnx
import pytest

import shardplan
from tests.onnx_reading.stock import alternating, assert_parts_match

FOLDERS = ("bert", "bert_int8", "bert_optimized", "detr", "gpt2", "llama", "llama23")
PARTS = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
MERGED = [f"{folder}/decoder_model_merged" for folder in ("t5", "whisper")]
WITH_CACHE = [
    "gpt2/model",
    "llama/model",
    *MERGED,
    *(m.replace("model_merged", "with_past_model") for m in MERGED),
]
EXPORTS = [f"{f}/model" for f in FOLDERS] + [f"{f}/{p}" for f in ("t5", "whisper") for p in PARTS]


@pytest.fixture
def export(shared, request):
    """The model's path, what its folder says about it, and each set of inputs."""
    path = shared / "data/exports" / f"{request.param}.onnx"
    case = json.loads((path.parent / "cases.json").read_text())[path.name]
    keys = [key for key in ("inputs", "first_inputs") if key in case]
    return path, case, [dict(np.load(path.parent / case[key])) for key in keys]


def on_three_small_devices(path, **options):
    whole = shardplan.place(path, cluster="h100", method="greedy", **options)
    memory = int(0.7 * whole.evaluation.memory["h100"])
    result = shardplan.place(path, cluster="3xh100", memory=memory, method="greedy", **options)
    assert len(set(result.plan)) > 1
    assert result.details["fallback_operators"] == []
    return result


@pytest.mark.parametrize("export", EXPORTS, indirect=True)
def test_parts_match_the_whole_model_wherever_it_is_cut(export, tmp_path):
    path, case, feeds = export
    assert_parts_match(on_three_small_devices(path, dims=case["dims"]), tmp_path / "tight", *feeds)
    roomy = shardplan.place(path, cluster="3xh100", dims=case["dims"], method="ort-greedy")
    assert_parts_match(alternating(roomy, 5), tmp_path / "fifths", *feeds)


@pytest.mark.parametrize("export", EXPORTS, indirect=True)
def test_sharded_model_matches(export, tmp_path):
    path, case, feeds = export
    result = shardplan.shard(path, cluster="2xh100", dims=case["dims"], method="greedy")
    shardplan.save(result, tmp_path / "plan.json")
    assert shardplan.check(tmp_path / "plan.json") == result.evaluation
    assert shardplan.run(tmp_path / "plan.json", inputs=feeds[0]).matches


@pytest.mark.parametrize("export", WITH_CACHE, indirect=True)
def test_a_context_is_all_that_a_decoder_needs(export):
    path, case, feeds = export
    result = on_three_small_devices(path, dims=case["context_dims"], context=case["context"])
    for inputs in (None, feeds[-1]):
        report = shardplan.run(result, inputs=inputs)
        assert report.matches
        assert (report.details["decode_steps"], report.details["cache_bytes_sent"]) == (8, 0)


@pytest.mark.parametrize("export", MERGED, indirect=True)
def test_merged_decoder_is_split_in_both_branches_and_counts_weights_once(export, tmp_path):
    path, case, feeds = export
    result = on_three_small_devices(path, dims=case["context_dims"], context=case["context"])
    assert_parts_match(result, tmp_path, *feeds)
    parts = json.loads((tmp_path / "manifest.json").read_text())["parts"]
    for taken in (False, True):
        assert len({p["device"] for p in parts if p["when"] == {"use_cache_branch": taken}}) > 1
    stored = sum(onnx.numpy_helper.to_array(w).nbytes for w in onnx.load(path).graph.initializer)
    resident = [tensor.resident for tensor in result.problem.tensors]
    # Whisper's head is a transposed copy of its embedding, which is a fifth of its weights.
    assert 0.95 < result.problem.workloads[0].sizes[resident].sum() / stored < 1.25
    shardplan.export(result, "ort", tmp_path / "placed.onnx")
    (switch,) = onnx.load(tmp_path / "placed.onnx").graph.node
    for branch in switch.attribute:
        assert len({entry.value for node in branch.g.node for entry in node.metadata_props}) > 1


@pytest.mark.parametrize("export", MERGED[:1], indirect=True)
def test_a_branch_that_is_not_taken_costs_nothing(export, tmp_path):
    path, case, _ = export
    options = {"cluster": "3xh100", "dims": case["context_dims"], "context": 16}
    result = shardplan.place(path, method="ort-greedy", **options)
    problem, cut = result.problem, alternating(result, 5).plan
    movable = {members[0] for members in problem.groups if len(members) == 1}
    first_only = [i in movable and n.name.endswith("@else") for i, n in enumerate(problem.nodes)]
    figures = shardplan.place(
        path,
        method="start",
        start={
            n.name: f"h100:{d * own}"
            for n, d, own in zip(problem.nodes, cut, first_only, strict=True)
        },
        **options,
    )
    assert figures.details["tokens_per_second"] == result.details["tokens_per_second"]
    assert figures.details["time_to_first_token"] > result.details["time_to_first_token"]
    shardplan.save(figures, tmp_path / "plan.json")
    assert shardplan.check(tmp_path / "plan.json") == figures.evaluation
