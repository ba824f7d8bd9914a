"""One line in the registry is all that the shared commands need to know of a planner."""

import json
import subprocess
import sys

import shardplan
from shardplan.planners.registry import PLANNERS, Registration, kind_of
from tests.conftest import ROOT

TOY = Registration("tests.toy_planner:deal", "tests.toy_planner")


def test_a_new_planner_is_batched_checked_run_exported_and_reported(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(PLANNERS, "toy", TOY)
    # A batch runs in other processes, which must see the new line too.
    (tmp_path / "sitecustomize.py").write_text(
        f"from shardplan.planners.registry import *\nPLANNERS['toy'] = {TOY!r}"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    (tmp_path / "jobs.json").write_text("[5, 1, 4, 2]")
    (tmp_path / "suite.toml").write_text(
        'command = "deal"\ninputs = ["jobs.json"]\nmethods = ["greedy", "auto"]'
    )
    cli("batch", "suite.toml", "-o", "results")
    runs = shardplan.read_results("results").set_index("method")
    assert runs["objective"].to_dict() == {"greedy": 9, "auto": 6}
    assert "0.667" in cli("report", "results")

    plan = tmp_path / "results" / runs["plan"]["auto"]
    assert cli("check", plan, "--json")["objective"] == 6
    assert cli("run", plan, "--json")["matches"]
    cli("export", plan, "--format", "loads", "-o", "loads.json")
    assert json.loads((tmp_path / "loads.json").read_text()) == {"a": 6, "b": 6}
    cli("report", plan, "-o", "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert "Dealt jobs" in page
    assert "<svg" in page


def test_each_planner_is_registered_under_the_name_that_its_plans_carry():
    assert [kind_of(name).planner.name for name in PLANNERS] == list(PLANNERS)


def test_help_imports_no_planner():
    script = (
        "import sys; from shardplan.cli.main import main; main(['--help'], standalone_mode=False);"
        "sys.exit(' '.join({'numpy', 'onnx', 'ortools'} & set(sys.modules)) or 0)"
    )
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (0, "")
