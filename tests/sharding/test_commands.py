"""`shard` on IOPDDL files, as a user meets it."""

import gzip
import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

from shardplan.api.plans import load, save
from shardplan.api.shard_call import shard
from shardplan.model.errors import InputError
from shardplan.model.sharding.problem import ShardingProblem
from shardplan.planners.sharding import iopddl
from tests.conftest import EXAMPLES
from tests.sharding.problems import FORBIDDEN, SEEDS, random_problem

EXAMPLE = EXAMPLES / "sharding.json"
DIFFERENT = [FORBIDDEN, 0, 0, FORBIDDEN]


def edited(place, value):
    document = json.loads(EXAMPLE.read_text())
    *path, last = ("problem", *place)
    parent = document
    for step in path:
        parent = parent[step]
    parent[last] = value
    Path("edited.json").write_text(json.dumps(document))
    return "edited.json"


@pytest.mark.parametrize("method", ["auto", "cpsat", "mip"])
def test_shard_check_and_export(cli, method):
    # Columns and then rows need no reshard: 100 + 140 + 5.
    result = cli("shard", EXAMPLE, "--method", method, "-o", "plan.json", "--json")
    assert (result["status"], result["objective"], result["bound"]) == ("optimal", 245, 245)
    assert result["baselines"].keys() == {"cheapest", "least-memory", "greedy"}
    assert cli("check", "plan.json", "--json")["objective"] == 245
    cli("export", "plan.json", "--format", "iopddl", "-o", "solution.json")
    assert json.loads(Path("solution.json").read_text()) == [1, 1, 2, 2, 0]
    assert "no operators to run" in cli("run", "plan.json", status=2)


def test_baselines_by_name(cli):
    # Its own costs alone leave both weights whole, which does not fit.
    problem = edited(("nodes", "costs", 0), [0, 1, 1])
    assert "above the limit of 600" in cli("shard", problem, "--method", "cheapest", status=1)
    # All by columns: 100 + 110 + 5, and two reshards of 60.
    assert cli("shard", EXAMPLE, "--method", "least-memory", "--json")["objective"] == 335
    assert cli("shard", problem, "--method", "greedy", "--json")["memory"]["device"] <= 600


def test_greedy_repairs_each_overflow():
    """Each pair of nodes has room for one fast node, and the second of each gains less."""
    costs, intervals = [[0, 9], [0, 5]] * 2, [[0, 1], [0, 1], [1, 2], [1, 2]]
    problem = ShardingProblem.from_rows(costs, [[10, 1]] * 4, intervals, limit=11)
    result = shard(problem, method="greedy")
    assert result.evaluation.feasible
    assert result.objective >= 10


def test_gzip_and_byte_order_mark(cli):
    Path("packed.json.gz").write_bytes(gzip.compress(EXAMPLE.read_text().encode("utf-8-sig")))
    assert cli("shard", "packed.json.gz", "--json")["objective"] == 245


def test_edited_plan_is_judged_afresh(cli):
    cli("shard", EXAMPLE, "-o", "plan.json")
    plan = json.loads(Path("plan.json").read_text())
    for choice, status, message in [
        ([1, 2, 2, 2, 0], 1, "forbidden choice at edge 0"),
        ([0, 1, 2, 2, 0], 1, "above the limit of 600"),
        ([1, 1, 2, 3, 0], 2, "node 3 has no strategy 3"),
        ([1, 1, 2, 10**30, 0], 2, "node 3 has no strategy"),
        ([1, 1], 2, "2 strategies for 5 nodes"),
    ]:
        Path("plan.json").write_text(json.dumps(plan | {"plan": choice}))
        assert message in cli("check", "plan.json", status=status)


def test_large_problem_stays_in_its_file(tmp_path):
    size = 320
    problem = ShardingProblem.from_rows(
        [[1] * size] * 2, [[1] * size] * 2, [[0, 1]] * 2, [[0, 1]], [[3] * size**2]
    )
    path, plan = tmp_path / "large.json", tmp_path / "plan.json"
    path.write_text(json.dumps(iopddl.encode_problem(problem)))
    result = shard(path, memory=7, method="cheapest")
    save(result, plan)
    assert plan.stat().st_size < 2000
    assert (load(plan).objective, load(plan).problem.limit) == (5, 7)
    save(shard(result.problem, method="cheapest"), whole := tmp_path / "whole.json")
    path.write_text("{}")
    assert load(whole).objective == 5
    with pytest.raises(InputError, match="has changed"):
        load(plan)


def test_too_little_memory_says_how_much(cli):
    # The two weights, the second product and the output: 200 + 200 + 20 + 80.
    output = cli("shard", EXAMPLE, "--memory", "450", status=1)
    assert "infeasible: the nodes live at time 2 use at least 500, which is 50 above" in output


@pytest.mark.parametrize(
    ("edges", "reason"),
    [
        ([[0, 1]], "uses 111, which is 61 above the limit of 50"),
        ([[0, 1], [1, 2], [2, 0]], "every plan makes a forbidden choice"),
    ],
)
def test_infeasibility_that_needs_a_solver(edges, reason):
    usages = [[1, 200], [9, 109], [1, 1]]
    problem = ShardingProblem.from_rows(
        [[0, 0]] * 3, usages, [[0, 1]] * 3, edges, [DIFFERENT] * len(edges), limit=50
    )
    result = shard(problem)
    assert result.status == "infeasible"
    assert reason in result.reason


def test_totals_beyond_64_bits_are_exact():
    costs = [[FORBIDDEN - 1, 10**30, float("inf")]] * 20
    result = shard(ShardingProblem.from_rows(costs, [[0] * 3] * 20, [[0, 0]] * 20))
    assert (result.status, result.objective) == ("optimal", 20 * FORBIDDEN - 20)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("usage_limt",), 5, "did you mean 'usage_limit'"),
        (("usage_limit",), -1, "problem.usage_limit: input should be greater"),
        (("nodes", "costs", 1, 0), -4, "node costs: row 1 has -4"),
        (("nodes", "costs", 1, 0), 0.5, "problem.nodes.costs[1][0]"),
        (("nodes", "costs", 1, 0), float("nan"), "problem.nodes.costs[1][0]"),
        (("nodes", "costs", 4), [], "node 4 has no strategy"),
        (("nodes", "costs"), [], "no nodes"),
        (("nodes", "usages", 4), [1, 2], "usages: row 4 should have 1 entries, not 2"),
        (("nodes", "usages", 4), [2**63 - 1], "must total less than 2^63"),
        (("nodes", "intervals"), [[0, 1]], "intervals: expected 5 rows, not 1"),
        (("edges", "nodes", 3), [3, 5], "edge 3 names node 5"),
        (("edges", "costs", 3), [0], "edge costs: row 3 should have 3 entries"),
    ],
)
def test_bad_input_names_the_place(cli, place, value, message):
    output = cli("shard", edited(place, value), status=2)
    assert output.startswith("error: edited.json: ")
    assert message in output


def test_fractions_are_not_truncated():
    with pytest.raises(InputError, match=r"row 0 has 0\.25"):
        ShardingProblem.from_rows([[0.25]], [[1]], [[0, 1]])


@pytest.mark.parametrize("seed", SEEDS)
def test_reader_round_trips_and_refuses_damage_cleanly(seed):
    problem, rng = random_problem(seed), random.Random(seed)
    document = json.loads(json.dumps(iopddl.encode_problem(problem)))
    again = iopddl.decode_problem(document)
    for field in ("starts", "costs", "usages", "intervals", "edges", "edge_costs", "limit"):
        assert np.array_equal(getattr(again, field), getattr(problem, field))
    rows = document["problem"]["nodes"][rng.choice(["costs", "usages", "intervals"])]
    parent = rng.choice([rows, rng.choice(rows)])
    parent[rng.randrange(len(parent))] = rng.choice([None, -1, 0.5, "x", [], {}, [[1]]])
    with pytest.raises(InputError):
        iopddl.decode_problem(document)


@pytest.mark.parametrize(("instance", "best"), [("B", 532_843), ("G", 217_039)])
def test_contest_instances_are_proven_optimal(cli, shared, instance, best):
    path = shared / "data" / "iopddl" / f"{instance}.json.gz"
    result = cli("shard", path, "-o", "plan.json", "--json")
    assert (result["status"], result["objective"]) == ("optimal", best)
    cli("export", "plan.json", "--format", "iopddl", "-o", "solution.json")
    checker = runpy.run_path(str(shared / "checkers" / "score_iopddl.py"))
    problem, solution = checker["load"](str(path))["problem"], checker["load"]("solution.json")
    assert checker["score"](problem, solution) == best
