import json

import numpy as np
import onnxruntime as ort
import pytest

import shardplan
from shardplan.planners.placement.onnx.run import run_placement
from shardplan.runtime.compare import RunOptions
from tests.placement.decoders.models import TINY, write_multi_head, write_unfused


def split(count, **options):
    """Layer N on device N modulo `count`, so that data returns to earlier devices."""
    pins = {f"*/layers.{layer}/*": f"t4:{layer % count}" for layer in range(4)}
    options = {"cluster": f"{count}xt4", "context": 64, "method": "greedy", **options}
    return shardplan.place(TINY, pins=pins, **options)


def logits_without_a_cache(ids):
    session = ort.InferenceSession(TINY)
    feeds = {i.name: np.zeros((len(ids), 2, 0, 32), np.float32) for i in session.get_inputs()}
    return session.run(["logits"], feeds | {"input_ids": ids, "attention_mask": np.ones_like(ids)})[
        0
    ]


@pytest.mark.parametrize("backend", ["sim", "mpi"])
@pytest.mark.parametrize("count", [2, 3])
def test_split_decoder_generates_as_the_whole_and_sends_no_cache(count, backend):
    report = shardplan.run(split(count), backend=backend)
    assert (report.matches, report.max_abs_error) == (True, 0)
    assert (report.details["decode_steps"], report.details["cache_bytes_sent"]) == (8, 0)
    assert report.details["bytes_sent"] >= 3 * (32 + 8) * 128 * 4
    assert np.shape(report.details["tokens"]) == (1, 9)


def test_steps_continue_the_prompt():
    prompt = np.array([[5, 9, 200], [7, 7, 31]])
    outputs = shardplan.run(split(2), inputs={"input_ids": prompt}).outputs
    tokens = outputs["generated_tokens"]
    expected = logits_without_a_cache(np.hstack([prompt, tokens[:, :-1]]))
    stepwise = np.hstack([outputs["logits"], *(outputs[f"step{n}/logits"] for n in range(1, 9))])
    np.testing.assert_allclose(stepwise, expected, atol=0.02)
    assert np.array_equal(tokens, stepwise[:, 2:].argmax(axis=-1))


@pytest.mark.parametrize(("context", "prompt", "steps"), [(4, 1, 3), (2048, 504, 8)])
def test_run_stays_within_the_context_and_the_rotary_tables(context, prompt, steps):
    report = shardplan.run(split(2, context=context))
    assert report.matches
    assert (report.outputs["logits"].shape[1], report.details["decode_steps"]) == (prompt, steps)


@pytest.mark.parametrize("write", [write_unfused, write_multi_head])
def test_other_styles_of_decoder_run(tmp_path, write):
    pins = {"embed": "cpu", "a*": "t4", "head": "cpu"}
    model = write(tmp_path / "m.onnx")
    result = shardplan.place(model, cluster="t4+cpu", context=32, pins=pins, method="greedy")
    report = shardplan.run(result)
    assert (report.matches, report.details["cache_bytes_sent"]) == (True, 0)


def test_a_cache_that_crosses_a_link_is_counted(tmp_path):
    result = shardplan.place(write_unfused(tmp_path / "m.onnx"), cluster="2xt4", context=12)
    forbidden = tuple(int(node.name == "measure") for node in result.problem.nodes)
    report = run_placement(result.source, result.problem, forbidden, RunOptions())
    assert report.matches
    assert report.details["cache_bytes_sent"] == sum(range(4, 12)) * 8 * 4


def test_exports_bind_each_cache_to_its_attention_nodes_device(tmp_path):
    shardplan.save(split(3, shared_cache=True), tmp_path / "plan.json")
    shardplan.export(tmp_path / "plan.json", "onnx", tmp_path / "parts")
    shardplan.export(tmp_path / "plan.json", "ort", tmp_path / "placed.onnx")
    manifest = json.loads((tmp_path / "parts/manifest.json").read_text())
    cache = manifest["cache"]
    assert cache == json.loads((tmp_path / "placed.cache.json").read_text())
    assert (cache["context"], cache["shared"], len(cache["tensors"])) == (64, True, 8)
    for entry in cache["tensors"]:
        assert entry["device"] == f"t4:{int(entry['past'].split('.')[1]) % 3}"
        assert (entry["shape"], entry["dtype"]) == ([1, 2, 64, 32], "float32")
        (part,) = (part for part in manifest["parts"] if entry["past"] in part["inputs"])
        assert part["device"] == entry["device"]
        assert entry["present"] in part["outputs"]
