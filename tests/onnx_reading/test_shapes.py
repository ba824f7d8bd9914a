"""Shapes that follow from input shapes and constants, and those that do not."""

import numpy as np
import onnx
import pytest

import shardplan
from shardplan import InputError
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.shapes.inference import Shapes
from tests.onnx_models import write_model
from tests.onnx_reading.stock import alternating, assert_parts_match, run_stock

COMPUTED = {
    "through floats": """<float half = {0.5}, int64[1] zero = {0}> {
        s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) c = Ceil(h) ends = Cast<to=7>(c)
        starts = Mul(ends, zero) y = Slice(x, starts, ends) }""",
    "pads": """<int64 eight = {8}> {
        s = Shape(x) r = Mod(s, eight) pads = Concat<axis=0>(r, s) y = Pad(x, pads) }""",
    "a branch on a shape": """<int64 limit = {20}> {
        count = Size(x) large = Greater(count, limit)
        y = If(large) <then_branch = t () => (float[a, b] p) { p = Concat<axis=0>(x, x) },
                       else_branch = e () => (float[c, d] q) { q = Identity(x) }> }""",
    "the hits of a constant mask": """{
        s = Shape(x) ones = ConstantOfShape<value=float[1] {1}>(s) upper = Trilu(ones)
        hits = NonZero(upper) y = Cast<to=1>(hits) }""",
    "a loop that grows": """<int64 trips = {3}, bool on = {1}> {
        y = Loop(trips, on, x) <body = b (int64 i, bool c, float[a, 6] v) => (bool d, float[e, 6] u)
            { d = Identity(c) u = Concat<axis=0>(v, x) }> }""",
    "a while loop": """<int64 start = {1}, int64 two = {2}, bool on = {1}> {
        count = Size(x)
        last, y = Loop("", on, start)
            <body = b (int64 i, bool c, int64 v) => (bool d, int64 u, float[a, 6] o)
            { u = Mul(v, two) d = Less(u, count) o = Identity(x) }> }""",
    "uneven parts": """<int64 four = {4}, int64 last = {-1}> {
        parts = SplitToSequence<axis=1>(x, four) rest = SequenceAt(parts, last)
        more = SequenceInsert(parts, rest) y = ConcatFromSequence<axis=1>(more) }""",
    "rows stacked again": """{
        rows = SplitToSequence<keepdims=0>(x)
        y = ConcatFromSequence<axis=-1, new_axis=1>(rows) }""",
}


@pytest.mark.parametrize("body", COMPUTED.values(), ids=COMPUTED)
@pytest.mark.parametrize("rows", [3, 7])
def test_computed_shape_is_that_of_a_real_run(body, rows, tmp_path):
    path = write_model(tmp_path / "m.onnx", f"g (float[n, 6] x) => (float[] y) {body}")
    model, inputs = OnnxModel(path), {"x": np.ones((rows, 6), np.float32)}
    shape = Shapes(model, {"n": rows})[model.graph.outputs[0]].shape
    assert shape == run_stock(path, inputs)["y"].shape
    result = shardplan.place(path, cluster="2xt4", dims={"n": 5}, method="ort-greedy")
    assert shardplan.run(alternating(result, 1), inputs=inputs).matches
    sharded = shardplan.shard(path, cluster="2xt4", dims={"n": rows}, method="greedy")
    assert shardplan.run(sharded).matches


def test_sizes_that_only_a_run_knows_are_never_guessed(tmp_path):
    text = """g (float[8, 6] x, int64[2] sizes) => (float[8, left] a, float[8, right] b)
        { a, b = Split<axis=1>(x, sizes) }"""
    path = write_model(tmp_path / "m.onnx", text)
    for planner in (shardplan.place, shardplan.shard):
        with pytest.raises(InputError, match=r"tensor 'a'.*add --dim left=N"):
            planner(path, cluster="2xt4")
        result = planner(path, cluster="2xt4", dims={"left": 5, "right": 5})
        assert shardplan.run(result, inputs={"sizes": np.array([1, 5])}).matches


def test_inference_overrules_a_declared_name_that_is_reused(tmp_path):
    text = """g (float[1, 1, h, h] x) => (float[1, 1, h, h] y)
        { y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) }"""
    result = shardplan.place(write_model(tmp_path / "m.onnx", text), cluster="t4", dims={"h": 8})
    assert result.evaluation.memory["t4"] == 4 * (64 + 16)


def test_only_plain_dims_are_asked_for_and_a_formula_may_still_be_given(tmp_path):
    text = 'g (float[a] x, float[b] z, float["a + b"] m) => (float[] y) { y = Relu(m) }'
    path = write_model(tmp_path / "m.onnx", text)
    with pytest.raises(InputError, match=r"add --dim a=N --dim b=N$"):
        shardplan.place(path, cluster="t4")
    for dims, size in (({"a": 2, "b": 3}, 5), ({"a": 2, "b": 3, "a + b": 9}, 9)):
        assert shardplan.place(path, cluster="t4", dims=dims).evaluation.memory["t4"] == 8 * size


def test_an_input_without_a_shape_takes_one_from_its_dims(tmp_path):
    path = write_model(tmp_path / "m.onnx", "g (float[] x) => (float[] y) { y = Relu(x) }")
    with pytest.raises(InputError, match="add --dim x:0=N"):
        shardplan.place(path, cluster="t4")
    result = shardplan.place(path, cluster="t4", dims={"x:0": 2, "x:1": 3})
    assert shardplan.run(result).outputs["y"].shape == (2, 3)


def test_constant_dims_survive_a_cut_and_the_others_stay_dynamic(tmp_path):
    text = """g (float[batch, seq, 32] x) => (float[] y) <int64[2] heads = {4, 8}> {
        outer = Shape<end=2>(x) shape = Concat<axis=0>(outer, heads) split = Reshape(x, shape)
        y = Relu(split) }"""
    path = write_model(tmp_path / "m.onnx", text)
    result = shardplan.place(path, cluster="2xt4", dims={"batch": 4, "seq": 8})
    assert_parts_match(alternating(result, 1), tmp_path, {"x": np.ones((3, 5, 32), np.float32)})
    declared = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for part in tmp_path.glob("part*.onnx")
        for value in onnx.load(part).graph.input
    }
    assert (declared["shape"], declared["split"]) == ([4], [0, 0, 4, 8])


def test_a_part_that_does_not_load_is_not_exported(tmp_path, monkeypatch):
    text = "g (float[2] x) => (float[2] y) { h = Relu(x) y = Neg(h) }"
    result = shardplan.place(write_model(tmp_path / "m.onnx", text), cluster="2xt4")

    def save_nothing(weights, part, name):
        weights._path.with_name(name).touch()

    monkeypatch.setattr("shardplan.formats.onnx.weight_file.WeightFile.save", save_nothing)
    with pytest.raises(InputError, match=r"cannot load part000\.onnx"):
        shardplan.export(result, "onnx", tmp_path / "parts")
    assert not list((tmp_path / "parts").iterdir())


def test_an_operator_of_a_plug_in_is_priced_as_a_product_and_exported_with_a_note(tmp_path):
    text = "g (float[8, 64] x) => (float[8, 64] y) { y = com.microsoft.Unheard(x, w) }"
    path = write_model(tmp_path / "m.onnx", text, {"w": (64, 64)})
    device = shardplan.Device("d", flops={"float32": 1.0})
    result = shardplan.place(path, cluster=shardplan.Cluster((device,)))
    assert result.objective == 2 * 8 * 64 * 64 + 64 * 64
    assert result.details["fallback_share"] == 1
    assert "could not be checked" in shardplan.export(result, "onnx", tmp_path / "parts")[1]


def test_nested_functions_with_attribute_references_cost_what_they_compute(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[4, 8] x) => (float[] y) { [call] y = local.Outer<along = 1>(x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <along> (x) => (y) { h = local.Twice<axis: int = @along>(x) y = Relu(h) }
        <domain: "local", opset_import: ["" : 18]>
        Twice <axis> (x) => (y) { y = Concat<axis: int = @axis>(x, x) }""")
    onnx.save(model, tmp_path / "m.onnx")
    cluster = shardplan.Cluster((shardplan.Device("d", flops={"float32": 1.0}),))
    for pins, num_nodes in (({}, 2), ({"call": "d"}, 1)):
        result = shardplan.place(tmp_path / "m.onnx", cluster=cluster, pins=pins)
        assert (result.objective, result.problem.num_nodes) == (64, num_nodes)
        assert shardplan.run(result).outputs["y"].shape == (4, 16)


def test_what_is_computed_from_weights_alone_is_a_weight(tmp_path):
    text = """g (float[1, 64] x) => (float[1, 128] y) {
        both = Concat<axis=1>(w, w) once = Transpose(v) again = Transpose(v) same = Identity(v)
        a = MatMul(x, once) b = MatMul(a, again) c = MatMul(b, same) y = MatMul(c, both) }"""
    path = write_model(tmp_path / "m.onnx", text, {"w": (64, 64), "v": (64, 64)})
    for planner in (shardplan.place, shardplan.shard):
        result = planner(path, cluster="t4")
        assert result.evaluation.memory["t4"] == 4 * 16_384 + 256 + 512
        assert shardplan.run(result).matches
