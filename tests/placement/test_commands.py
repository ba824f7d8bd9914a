import json
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import shardplan
from shardplan.model.placement.problem import Objective
from shardplan.planners.placement.json_format import decode_problem, encode_problem
from tests.conftest import EXAMPLES, TINY_LLAMA
from tests.onnx_models import write_chain
from tests.placement.random_problems import brute_force, random_problem

CHAIN = ("place", "m.onnx", "--dim", "batch=2")


def test_place_check_run(cli, tmp_path):
    write_chain(tmp_path / "m.onnx")
    placed = cli(*CHAIN, "--cluster", "2xt4", "--memory", "20kB", "-o", "plan.json", "--json")
    assert placed["status"] == "optimal"
    assert placed["baselines"]["ort-greedy"] is None
    assert cli("check", "plan.json", "--json")["objective"] == placed["objective"]
    np.savez("in.npz", x=np.zeros((7, 64)))
    report = cli("run", "plan.json", "--inputs", "in.npz", "--outputs", "out.npz", "--json")
    assert (report["matches"], report["collectives"]) == (True, {"send": 2})
    assert np.array_equal(np.load("out.npz")["y"], np.zeros((7, 64)))


def test_edited_plan_is_judged_afresh_and_loses_its_claims(cli, tmp_path):
    write_chain(tmp_path / "m.onnx")
    placed = cli(*CHAIN, "--cluster", "cpu+t4", "--memory", "20kB", "-o", "plan.json", "--json")
    plan = json.loads(Path("plan.json").read_text())
    plan["plan"]["middle"] = "t4"
    Path("plan.json").write_text(json.dumps(plan))
    checked = cli("check", "plan.json", "--json")
    assert (checked["status"], checked["bound"]) == ("feasible", None)
    assert checked["objective"] > placed["objective"]
    plan["plan"]["last"] = "t4"
    Path("plan.json").write_text(json.dumps(plan))
    assert "more than it has" in cli("check", "plan.json", status=1)
    assert "infeasible" in cli("run", "plan.json", status=1)


def test_plan_moves_with_its_input_but_notices_a_change(cli, tmp_path):
    (tmp_path / "a").mkdir()
    write_chain(tmp_path / "a/m.onnx")
    cli("place", "a/m.onnx", "--dim", "batch=1", "--cluster", "t4", "-o", "a/plan.json")
    shutil.move("a", "b")
    assert "optimal" in cli("check", "b/plan.json")
    write_chain(tmp_path / "b/m.onnx", external=True)
    assert "has changed" in cli("check", "b/plan.json", status=2)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (
            ("place", "cut.onnx", "--cluster", "t4"),
            2,
            "cut.onnx: not an ONNX model, or a truncated",
        ),
        (("place", "none.onnx", "--cluster", "t4"), 2, "none.onnx: No such file"),
        (("place", "m.onnx", "--cluster", "t4"), 2, "add --dim batch=N"),
        (("place", "m.onnx", "--cluster", "t4", "--dim", "bacth=1"), 2, "did you mean 'batch'"),
        (
            (*CHAIN, "--cluster", "c.toml"),
            2,
            "devices[0]: unknown key 'memroy'; did you mean 'memory'",
        ),
        ((*CHAIN, "--cluster", "4xh10"), 2, "did you mean 'h100'"),
        ((*CHAIN, "--cluster", "t4", "--memory", "lots"), 2, "expected a size"),
        ((*CHAIN, "--cluster", "t4", "--method", "gredy"), 2, "did you mean 'greedy'"),
        ((*CHAIN, "--cluster", "t4", "--pin", "frist=t4"), 2, "did you mean 'first'"),
        ((*CHAIN, "--cluster", "t4", "-o", "m.onnx"), 2, "is an input"),
        ((*CHAIN, "--cluster", "4xt4", "--memory", "10kB"), 1, "weight 'tied' is 16.38 kB"),
        ((*CHAIN, "--cluster", "t4", "--memory", "20kB"), 1, "more than all devices have"),
        ((*CHAIN, "--cluster", "2xt4", "--memory", "20kB", "--contiguous"), 1, "13.79 kB more on"),
    ],
)
def test_one_clear_message(cli, tmp_path, arguments, status, message):
    model = write_chain(tmp_path / "m.onnx")
    Path("cut.onnx").write_bytes(model.read_bytes()[:9000])
    Path("c.toml").write_text('[[devices]]\npreset = "t4"\nmemroy = "1GB"\n')
    assert message in cli(*arguments, status=status)


def test_cluster_rules_hold(cli):
    cli(
        "place",
        TINY_LLAMA,
        "--cluster",
        EXAMPLES / "cluster.toml",
        "--method",
        "greedy",
        "--colocate",
        "node_linear,node_linear_5",
        "-o",
        "plan.json",
    )
    result = shardplan.load("plan.json")
    homes = shardplan.assignment(result)
    assert homes["node_linear"] == homes["node_linear_5"]
    assert all(homes[n.name] != "small" for n in result.problem.nodes if n.op_type == "Softmax")
    assert 0 < result.evaluation.memory["small"] <= 950_000


def test_branches_overlap_under_latency(cli):
    # embed and right on one GPU (6 ms); left waits for 16 MB (1.007 ms), runs (4 ms) and sends
    # 8 MB back (0.507 ms); then head (1 ms). The mirror image hides the return behind right.
    placed = cli("place", EXAMPLES / "problem.json", "--json")
    assert placed["objective"] == pytest.approx(0.001 + 0.005 + 0.000507 + 0.001)


def test_users_heuristic_by_import_name(cli):
    Path("all_cpu.py").write_text(
        "def rule(problem, limits):\n    return (2,) * problem.num_nodes\n"
    )
    placed = cli("place", EXAMPLES / "problem.json", "--method", "all_cpu:rule", "--json")
    assert (placed["method"], placed["objective"]) == ("all_cpu:rule", pytest.approx(0.122))


@pytest.mark.parametrize("staged", [False, True])
def test_json_and_networkx_keep_the_problem(staged):
    for seed in range(10):
        problem = random_problem(seed, Objective.LATENCY, False, staged, max_nodes=4)
        document = json.loads(json.dumps(encode_problem(problem)))
        for copy in (
            decode_problem(document),
            shardplan.from_networkx(shardplan.to_networkx(problem)),
        ):
            assert brute_force(copy) == pytest.approx(brute_force(problem))


def test_networkx_graph_in_any_node_order():
    graph = nx.DiGraph()
    graph.add_node(2, time={"gpu": 1, "cpu": 9}, colour="red")
    graph.add_node(1, time={"cpu": 2})
    graph.add_edge(1, 2, size=16e9)
    result = shardplan.place(graph, cluster="t4+cpu")
    assert dict(shardplan.to_networkx(result).nodes(data="device")) == {"1": "cpu", "2": "t4"}
    assert result.objective == pytest.approx(4 + 7e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"name": "right"', '"name": "left"', "two nodes are named 'left'"),
        ('["left", "right"]', '["left", "rigth"]', "did you mean 'right'"),
        ('"right", "readers": ["head"]', '"right", "readers": ["embed"]', "has a cycle"),
        ("0.004", "NaN", "nodes[1].time.gpu"),
        ('"16MB"', "-1", "tensors[1].size"),
        ('"gpu": 0.004', '"gpuu": 0.004', "did you mean 'gpu'"),
        ('"objective"', '"cluster"', "appears twice"),
    ],
)
def test_bad_problem_files(cli, old, new, message):
    Path("p.json").write_text((EXAMPLES / "problem.json").read_text().replace(old, new))
    assert message in cli("place", "p.json", status=2)
