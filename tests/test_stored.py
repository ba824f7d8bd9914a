"""Files that a release wrote must open whole in every later one. Never regenerate them."""

import json

import pytest

import shardplan
from tests.conftest import STORED

PLANS = sorted(STORED.glob("*.plan.json"))


def test_there_is_a_plan_of_each_kind():
    kinds = {json.loads(path.read_text())["planner"] for path in PLANS}
    assert kinds == {"placement", "reshard", "reshard-many", "sharding", "model-sharding"}


@pytest.mark.parametrize("path", PLANS, ids=lambda path: path.name)
def test_a_plan_keeps_its_figures_and_claims(path):
    stored, result = json.loads(path.read_text()), shardplan.load(path)
    assert (result.status, result.method) == (stored["status"], stored["method"])
    assert (result.bound, result.baselines) == (stored["bound"], stored["baselines"])
    verdict = shardplan.check(path)
    assert verdict.cost == pytest.approx(stored["objective"], rel=1e-12)
    assert verdict.memory == stored["memory"]


@pytest.mark.parametrize("name", ["model-placement", "reshard", "reshard-many", "model-sharding"])
def test_a_plan_still_runs(name):
    assert shardplan.run(STORED / f"v1-{name}.plan.json").matches


def test_a_cluster_and_a_problem_give_the_same_cost():
    stored = shardplan.load(STORED / "v1-placement.plan.json")
    result = shardplan.place(STORED / "v1-problem.json", cluster=STORED / "v1-cluster.toml")
    assert result.problem.cluster == stored.problem.cluster
    assert result.objective == pytest.approx(stored.objective)


def test_a_suite_names_the_same_runs(cli):
    assert "16 to run" in cli("batch", STORED / "v1-suite.toml", "-o", "results", "--dry-run")
