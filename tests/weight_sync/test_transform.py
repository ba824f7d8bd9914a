import json
import pickle
import runpy

import numpy as np
import pytest

import shardplan
from shardplan.model.layouts.boxes import extent, index
from shardplan.solvers.weight_sync.bounds import lower_bound
from tests.conftest import EXAMPLES
from tests.reshard.cases import seeds
from tests.weight_sync.cases import quantized, random_sync, split_sources

FP8 = "float8_e4m3fn"


def quick(problem, **options):
    return shardplan.reshard(problem, method="greedy", **options)


def model(*transform, **more):
    return {
        "arrays": {"w.0": [8, 8], "w.1": [8, 8]},
        "source": {"mesh": "x=4", "rules": {"*": "x"}},
        "target": {"mesh": "y=2", "devices": "4-5", "rules": {"*": "y"}},
        "transform": list(transform),
        **more,
    }


def with_steps(*steps):
    return model({"from": "w.0", "steps": list(steps), "to": "v"})


def assert_same_bits(moved, targets):
    assert moved.keys() == targets.keys()
    for name, whole in targets.items():
        assert (moved[name].shape, moved[name].dtype) == (whole.shape, whole.dtype)
        for device, box in moved[name].sharding.tiles(whole.shape).items():
            assert moved[name].shards[device].tobytes() == whole[index(box)].tobytes(), name


@pytest.mark.parametrize("seed", seeds(20))
def test_random_chains_equal_numpy_within_their_memory(seed, tmp_path):
    problem, sources, targets = random_sync(seed)
    cluster = ["10xl4", "2x5xh100"][seed % 2]
    result = quick(problem, cluster=cluster, spare=[600, 3000, 10**6][seed % 3])
    if result.plan is None:
        result = quick(problem, cluster=cluster)
    assert result.objective >= lower_bound(result.problem) * (1 - 1e-9)
    shardplan.save(result, tmp_path / "plan.json")
    stored = pickle.loads(pickle.dumps(shardplan.load(tmp_path / "plan.json")))
    assert (stored.problem, stored.evaluation) == (result.problem, result.evaluation)
    assert_same_bits(shardplan.apply(stored, split_sources(result, sources)), targets)
    report = shardplan.run(result)
    assert report.matches
    assert report.details["peak_memory"] <= report.details["planned_peak_memory"]


@pytest.mark.parametrize("name", ["llama8b_scanned", "qwen30b_experts"])
def test_tiny_twins_equal_the_checker_at_the_floor(name, shared):
    checker = runpy.run_path(str(shared / "checkers" / "transform_weights.py"))
    problem = json.loads((shared / f"data/reshard/sync_cases/{name}.tiny.json").read_text())
    result, arrays = quick(problem), checker["random_arrays"](problem)
    targets = {name: whole for name, (whole, _) in checker["targets"](problem, arrays).items()}
    assert_same_bits(shardplan.apply(result, split_sources(result, arrays)), targets)
    received = checker["score"](problem, {"steps": shardplan.transfers(result)})["received_bytes"]
    assert received == checker["busiest"](checker["needs"](problem), "floor")


@pytest.mark.parametrize("seed", seeds(8))
def test_the_transfers_say_where_everything_lands(seed):
    problem, sources, _ = random_sync(seed)
    result = quick(problem | {"quantize": {}, "cast": {}}, cluster="2x5xh100")
    moved = shardplan.apply(result, split_sources(result, sources))
    wholes = {(name, d): np.zeros(a.shape, a.dtype) for name, a in moved.items() for d in a.shards}
    for move in (move for step in shardplan.transfers(result) for move in step["transfers"]):
        whole, values = wholes[move["target"], move["to"]], sources[move["array"]]
        for factor in move.get("multiply", ()):
            values = (values.astype("f4") * np.float32(factor)).astype(values.dtype)
        if "lands" not in move:
            whole[index(move["box"])] = values[index(move["box"])]
        for landing in move.get("lands", ()):
            elements = values[index(landing["box"])].ravel()
            for number, turns in enumerate(np.ndindex(*(loop[0] for loop in landing["loops"]))):
                place = list(landing["start"])
                for turn, (_, dim, step) in zip(turns, landing["loops"], strict=True):
                    place[dim] += turn * step
                whole[tuple(place)] = elements[number % elements.size]
    for (name, device), whole in wholes.items():
        tile = moved[name].sharding.tiles(whole.shape)[device]
        assert np.array_equal(whole[index(tile)], moved[name].shards[device])


def test_what_lands_twice_on_a_device_is_sent_once():
    repeat = {"rearrange": "a b -> a (r b)", "sizes": {"r": 3}}
    result = quick(with_steps(repeat, {"slice": [3, 20], "dim": 1}) | {"arrays": {"w.0": [8, 8]}})
    # Four rows of eight floats, where gathering brings all eight rows.
    assert (result.details["received_bytes"], result.details["gather_received_bytes"]) == (128, 256)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("special", [0.0, np.inf, np.nan])
def test_a_block_may_span_senders_receivers_and_padding(special):
    steps = [{"pad": 12, "dim": 0}, {"multiply": -1}]
    rule = {"dtype": FP8, "block": [None, 2]}
    result = quick(with_steps(*steps) | {"arrays": {"w.0": [8, 8]}, "quantize": {"v": rule}})
    source = np.arange(64, dtype="f4").reshape(8, 8)
    source[:, :2], source[5, 0] = 0, special
    weights, scales = quantized(-np.pad(source, [(0, 4), (0, 0)]), **rule)
    moved = shardplan.apply(result, split_sources(result, {"w.0": source}))
    assert np.array_equal(moved["v_scale"], scales, equal_nan=True)
    assert np.array_equal(np.asarray(moved["v"], "f4"), weights.astype("f4"), equal_nan=True)
    assert np.signbit(np.asarray(moved["v"], "f4")[8:, 2:]).all()


@pytest.mark.parametrize("method", ["cpsat", "mip"])
def test_the_solvers_count_the_rounds_for_maxima(method):
    problem = model(quantize={"*": {"dtype": "int8", "block": [4, 8]}})
    result = shardplan.reshard(problem, method=method, warm_start=False, workers=1)
    # Two rounds with one message a device, and one in which a receiver has two, at 5 us each.
    assert result.status is shardplan.Status.OPTIMAL
    assert result.objective == pytest.approx(20e-6, rel=1e-3)
    assert result.bound <= result.objective


def test_out_is_filled_with_weights_and_scales():
    rule = {"dtype": "int8", "block": [4, 4], "suffix": ".s"}
    result = quick(model({"from": "w.1", "to": None}, quantize={"*": rule}, preallocated=True))
    ones = {name: np.ones((8, 8), "f4") for name in ("w.0", "w.1")}
    out = shardplan.apply(result, split_sources(result, ones))
    buffer = out["w.0.s"].shards[5]
    shardplan.apply(result, split_sources(result, {n: 254 * a for n, a in ones.items()}), out=out)
    assert list(out) == ["w.0", "w.0.s"] and buffer.tolist() == [[2, 2]]


def test_the_example_runs_over_mpi():
    assert shardplan.run(quick(EXAMPLES / "weight_sync.json"), backend="mpi").matches


def test_a_huge_array_is_planned_from_its_shape():
    flat = {"rearrange": "a b -> (b a)"}
    result = quick(with_steps(flat) | {"arrays": {"w.0": [2**20, 2**20]}})
    (first, *_) = shardplan.transfers(result)[0]["transfers"]
    assert extent(first["box"]) == (2**18, 2**19)


def test_gathering_is_a_baseline_where_it_fits():
    problem = with_steps({"multiply": 2})
    assert quick(problem).baselines["gather-then-slice"] > quick(problem).objective
    assert quick(problem, spare=100).baselines["gather-then-slice"] is None


@pytest.mark.parametrize(("dtype", "warns"), [("int8", True), (FP8, True), ("bfloat16", False)])
def test_a_cast_that_destroys_values_names_quantize(dtype, warns):
    notes = quick(model(cast={"*": dtype}, arrays={"w": [8], "skipped": None})).notes
    assert any("`quantize`" in note for note in notes) == warns


def test_an_edited_patch_is_refused(tmp_path, cli):
    shardplan.save(quick(with_steps({"multiply": 2})), path := tmp_path / "plan.json")
    document = json.loads(path.read_text())
    document["problem"]["recipes"][0]["outputs"][0]["patches"][0][1][1] = [1, 0]
    path.write_text(json.dumps(document))
    assert "a patch does not fit" in cli("run", path, status=2)


STACK = {"from": "w.{i}", "to": "v"}
BAD = [
    (model({"from": "x.{i}", "to": "v"}), "'x.{i}' matches no array"),
    (model(STACK, arrays={"w.0": [8], "w.2": [8]}), "gap in the stacked indices: 'w.1'"),
    (model(STACK, arrays={"w.0": [8], "w.1": [4]}), "cannot stack float32[8] and float32[4]"),
    (model(STACK, STACK), "'v' is made twice"),
    (model({"from": "w.0", "to": "w.1"}), "'w.1' is made twice"),
    (model({"from": "w.0"}), "transform[0].to: this key is required"),
    (model({"from": ["w.0", "w.1"], "to": "v"}), "several parts need `concat`"),
    (model({"from": ["w.{i}", "w.1"], "concat": {"dim": 0}, "to": "v{i}"}), "differ"),
    (model(STACK | {"concat": {"dim": 1, "shards": 3}}), "3 shards do not divide dim 1"),
    (model({"from": "w.0", "to": "{a}.{b}.{c}"}), "unstacks more dims"),
    (with_steps({"rearrange": "a -> a"}), "steps[0]: the pattern has 1 dims"),
    (with_steps({"rearrange": "a b -> a"}), "drops the axis 'b'"),
    (with_steps({"rearrange": "a (b c) -> a b c"}), "all but one of b, c"),
    (with_steps({"rearrange": "a (b c) -> a b c", "sizes": {"b": 3}}), "does not make the length"),
    (with_steps({"rearrange": "a b -> a b r"}), "the new axis 'r'"),
    (with_steps({"rearrange": "a b -> a (b"}), "is not valid"),
    (with_steps({"rearrange": "a ... -> ... a"}), "only names and brackets"),
    (with_steps({"slice": [4, 9], "dim": 0}), "outside dim 0"),
    (with_steps({"pad": 4, "dim": 0}), "would shrink"),
    (with_steps({"pad": 9, "dim": 2}), "has no dim 2"),
    (with_steps({"pad": 9}), "needs a `dim`"),
    (with_steps({"pad": 9, "multiply": 2}), "exactly one of"),
    (model(quantize={"*": {"dtype": FP8, "block": [3, 8]}}), "a target tile cuts a block"),
    (model(quantize={"*": {"dtype": FP8, "block": [4]}}), "the block has 1 dims"),
    (model(quantize={"*": {"dtype": "int4", "block": [4, 4]}}), "cannot quantize to int4"),
    (model(quantize={"*": {"dtype": FP8, "block": [4, 4], "suffix": ""}}), "2 arrays are named"),
    (
        with_steps({"rearrange": "(a two) -> two a", "sizes": {"two": 2}})
        | {"arrays": {"w.0": [2**30]}},
        "over 250,000 pieces",
    ),
]


@pytest.mark.parametrize(("problem", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_bad_input_exits_with_2_and_its_cause(problem, cause, cli, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(problem))
    assert cause in " ".join(cli("reshard", "bad.json", "--method", "greedy", status=2).split())
