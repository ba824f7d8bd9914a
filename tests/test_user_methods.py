"""A user's heuristic that goes wrong gets one message, from every planner."""

import numpy as np
import pytest

import shardplan
from tests.conftest import EXAMPLES

INPUTS = [
    (shardplan.place, "problem.json"),
    (shardplan.reshard, "reshard.json"),
    (shardplan.reshard, "reshard_model.json"),
    (shardplan.shard, "sharding.json"),
]


def slip(problem, limits):
    return 1 / 0


@pytest.mark.parametrize(("planner", "input"), INPUTS)
def test_a_fault_names_the_method_and_the_line(planner, input):
    with pytest.raises(shardplan.InputError, match=r"'slip' failed at .*line \d+: ZeroDivision"):
        planner(EXAMPLES / input, method=slip)


@pytest.mark.parametrize(("planner", "input"), INPUTS)
def test_nonsense_is_no_plan(planner, input):
    with pytest.raises(shardplan.InputError, match="'mine' returned 7, not a plan"):
        planner(EXAMPLES / input, heuristics={"mine": lambda problem, limits: 7})


@pytest.mark.parametrize("container", [list, np.array, lambda plan: tuple(np.array(plan))])
def test_lists_and_arrays_are_plans(container, tmp_path):
    result = shardplan.place(EXAMPLES / "problem.json", method=lambda *_: container([2] * 4))
    shardplan.save(result, tmp_path / "plan.json")
    assert result.plan == shardplan.load(tmp_path / "plan.json").plan == (2, 2, 2, 2)


def test_a_module_that_fails_on_import(cli, tmp_path):
    (tmp_path / "broken_method.py").write_text("1 / 0")
    output = cli("place", EXAMPLES / "problem.json", "--method", "broken_method:f", status=2)
    assert "cannot import the method 'broken_method:f': division by zero" in output
