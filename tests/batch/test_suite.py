"""Reading suites. Nothing here starts a run."""

import contextlib
import json
import shutil
import statistics

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardplan import InputError, generate_graph, run_batch
from shardplan.batch.suite import read_suite
from tests.conftest import EXAMPLES

USER = "tests.batch.methods:first_device"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": [1]}, "unknown key 'seed'; did you mean 'seeds'?"),
        ({"command": "plac"}, "did you mean 'place'?"),
        ({"methods": ["gredy"]}, "unknown method 'gredy'; did you mean 'greedy'?"),
        ({"methods": ["nowhere:f"]}, "cannot import the method 'nowhere:f'"),
        ({"methods": [{"method": USER, "parameters": {"x": 1}}]}, "unexpected keyword argument"),
        ({"methods": ["auto", {"method": "mip", "label": "auto"}]}, "2 methods are called 'auto'"),
        ({"inputs": ["a.json", "grahps/*.json"]}, "no file matches 'grahps/*.json'"),
        ({"inputs": ["a.json", "*.json"]}, "2 inputs are called 'a.json'"),
        ({"inputs": ["{data}/a.json"]}, "give it with --data"),
        ({"inputs": [{"path": "a.json", "attributes": {"gap": 1}}]}, "is a column of the results"),
        ({"inputs": [{"generate": {"nodes": 10**9}}]}, "inputs[0].generate.nodes[0]"),
        ({"options": {"time_limt": 1}}, "did you mean 'time_limit'?"),
        ({"options": {"time_limit": -1}}, "must be a number of seconds"),
        ({"options": {"time_limit": [1, 2]}}, "put it under [grid]"),
        ({"options": {"contiguous": "no"}}, "expected true or false"),
        ({"options": {"cluster": "missing.toml"}}, "missing.toml: No such file"),
        ({"options": {"objective": "througput"}}, "did you mean 'throughput'?"),
        ({"command": "reshard", "grid": {"objective": ["time", "byts"]}}, "did you mean 'bytes'?"),
        ({"command": "reshard", "options": {"spare": "some"}}, "option spare: expected a size"),
        ({"command": "shard", "options": {"mesh": "2 by 4"}}, "option mesh: a mesh is written"),
        ({"options": {"dims": {"batch": "many"}}}, "option dims: batch: "),
        ({"options": {"colocate": ["a", "b"]}}, "option colocate: [0]: "),
        ({"options": {"seed": 1}}, "list it under `seeds`"),
        ({"grid": {"cluster": ["t4", "h10"]}}, "unknown device preset 'h10'"),
        ({"grid": {"memory": ["50%", "lots"]}}, "expected a size"),
        ({"grid": {"memory": []}}, "grid.memory"),
        ({"grid": {name: list(range(100)) for name in "abcde"}}, "limit of 200,000 runs"),
        ({"seeds": [1, 1]}, "1 is listed twice"),
        ({"limits": {"time": float("nan")}}, "limits.time"),
    ],
)
def test_mistakes_are_reported_before_anything_runs(cli, write_suite, tmp_path, keys, message):
    output = cli("batch", write_suite(**keys), "-o", "out", status=2)
    assert "suite.toml" in output and message in output
    assert not (tmp_path / "out").exists()


def test_later_options_win(write_suite):
    suite = write_suite(
        inputs=["a.json", {"path": "a.json", "label": "fixed", "options": {"memory": 3}}],
        methods=[{"method": "auto", "options": {"Time-Limit": 2}}],
        options={"time_limit": 1, "memory": 0},
        grid={"memory": [1, 2]},
    )
    assert {run.description["instance"]: run.options for run in read_suite(suite).runs} == {
        "a.json (memory=1)": {"memory": 1, "time_limit": 2},
        "a.json (memory=2)": {"memory": 2, "time_limit": 2},
        "fixed": {"memory": 3, "time_limit": 2},
    }


def test_keys_follow_content_and_not_names(write_suite, tmp_path):
    def key(**keys):
        options = {"cluster": "cluster.toml", "time_limit": 5}
        return read_suite(write_suite(**{"options": options} | keys)).runs[0].key

    shutil.copy(EXAMPLES / "cluster.toml", tmp_path)
    shutil.copy(tmp_path / "a.json", tmp_path / "b.json")
    original = key()
    assert key(inputs="b.json", methods={"method": "greedy", "label": "new"}) == original
    assert key(options={"time_limit": 5.0, "cluster": "./cluster.toml"}) == original

    keys = [original, key(seeds=1), key(methods="auto"), key(grid={"time_limit": 6})]
    (tmp_path / "edited_method.py").write_text("def f(problem, limits, x=0): pass\n")
    mine = {"method": "edited_method:f"}
    keys += [key(methods=mine), key(methods=mine | {"parameters": {"x": 1}})]
    for name in ("a.json", "cluster.toml", "edited_method.py"):
        with (tmp_path / name).open("a") as file:
            file.write("\n")
        keys.append(key(methods=mine))
    assert len(set(keys)) == len(keys)


def test_cases_become_inputs(write_suite, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps([{"id": "x", "shape": [2]}, {"shape": [4]}]))
    suite = write_suite(command="reshard", inputs={"path": "{data}/cases.json", "cases": True})
    runs = read_suite(suite, tmp_path).runs
    assert [run.input.name for run in runs] == ["cases.json#x", "cases.json#1"]


def test_dry_run_lists_the_selected_runs(cli, write_suite, tmp_path):
    suite = write_suite(methods=["greedy", "auto"], seeds=[0, 1], grid={"memory": ["1GB", "9%"]})
    only = ("--only", "method=gr*", "--only", "memory=9%")
    assert cli("batch", suite, "-o", "out", "--dry-run", *only).splitlines() == [
        "a.json (memory=9%)  greedy  seed 0",
        "a.json (memory=9%)  greedy  seed 1",
        "2 to run, 0 already recorded",
    ]
    assert not (tmp_path / "out").exists()
    assert "no method matches 'x'" in cli("batch", suite, "-o", "out", "--redo", "x", status=2)


def test_warns_of_more_threads_than_cores(cli, write_suite):
    suite = write_suite(options={"workers": 1})
    assert "warning" not in cli("batch", suite, "-o", "out", "--dry-run")
    assert "exceed the" in cli("batch", suite, "-o", "out", "--dry-run", "--jobs", 4096)


def test_generated_graphs_have_the_size_and_ratio_asked_for():
    graph = generate_graph(2000, ccr=4, seed=1, bandwidth=1e9)
    compute = statistics.mean(time["*"] for _, time in graph.nodes(data="time"))
    sending = statistics.mean(size / 1e9 for *_, size in graph.edges(data="size"))
    assert len(graph) == 2000
    assert sending / compute == pytest.approx(4, rel=0.05)


def test_generated_graphs_never_change():
    """Records of generated graphs are keyed by the generator's arguments."""
    assert list(generate_graph(4).edges(data="size")) == [
        ("n0", "n1", 12893534),
        ("n1", "n2", 15236257),
        ("n2", "n3", 22360420),
    ]


WORDS = st.sampled_from(
    [
        "path",
        "label",
        "method",
        "options",
        "grid",
        "generate",
        "nodes",
        "attributes",
        "memory",
        "workers",
        "cluster",
        "cases",
        "time",
        "a.json",
        "*.json",
        "greedy",
        "50%",
        "t4",
        "parameters",
    ]
)
VALUES = st.recursive(
    WORDS | st.text(max_size=3) | st.integers(-1, 9) | st.floats() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)
KEYS = st.sampled_from(["command", "inputs", "methods", "seeds", "options", "grid", "limits"])


@pytest.mark.filterwarnings("ignore:.*exceed the")
@settings(max_examples=50, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(keys=st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
def test_any_suite_is_read_or_refused(write_suite, tmp_path, keys):
    with contextlib.suppress(InputError):
        assert run_batch(write_suite(**keys), tmp_path / "out", dry_run=True).pending
