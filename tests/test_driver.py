"""The rules that every planner gets from the driver, shown on placement."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import shardplan
from shardplan import Constraint, Status
from shardplan.model.placement.problem import Objective
from shardplan.solvers.core.driver import solve
from shardplan.solvers.placement.planner import PLANNER
from tests.conftest import EXAMPLES, TINY_LLAMA
from tests.placement.random_problems import brute_force, random_problem

ALL_ON_CPU = (2, 2, 2, 2)


@pytest.fixture(scope="module")
def solved():
    return shardplan.place(EXAMPLES / "problem.json")


def solve_with(strategy, problem, **options):
    heuristics = {"slow": lambda problem, limits: ALL_ON_CPU}
    planner = replace(PLANNER, heuristics=heuristics, strategies={"auto": strategy})
    return solve(planner, problem, **options)


@pytest.mark.parametrize(
    ("ending", "note"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died with status -9"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_best_plan_survives_the_solver(solved, ending, note):
    def strategy(search):
        search.offer(solved.plan, "doomed")
        ending()

    result = solve_with(strategy, solved.problem)
    assert (result.status, result.plan, result.method) == (Status.FEASIBLE, solved.plan, "doomed")
    assert note in result.notes[0]
    assert note in result.fault


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_the_best_plan_so_far(tmp_path, stop):
    command = [sys.executable, "-m", "shardplan", "place", TINY_LLAMA, "--cluster", "5xt4"]
    command += ["--objective", "throughput", "--time-limit", "200", "-o", tmp_path / "plan.json"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert b"cost" in process.stderr.readline()
        time.sleep(1)
        os.killpg(process.pid, stop)
        assert b"Traceback" not in process.stderr.read()
    saved = shardplan.load(tmp_path / "plan.json")
    assert (process.returncode, saved.interrupted, saved.status) == (0, True, Status.FEASIBLE)


def test_the_solver_never_frees_its_parents_garbage():
    script = """
import gc, os
from shardplan.solvers.core.forking import fork
parent = os.getpid()
class Session:
    def __del__(self):
        if os.getpid() != parent:
            os._exit(3)  # A real session would hang here, joining threads that are gone.
gc.disable()
garbage = Session()
garbage.cycle = garbage
del garbage
assert os.waitpid(fork(gc.collect), 0)[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_hook_may_not_change_the_objective(solved, factor):
    rule = Constraint(
        lambda *_: True, lambda model, on: model.minimize(factor * on["embed", "cpu"])
    )
    with pytest.raises(shardplan.InputError, match="changed the objective"):
        shardplan.place(solved.problem, warm_start=False, constraints=[rule])


def test_an_edit_at_the_same_cost_does_not_pass_for_keeping_a_constraint(tmp_path, cli):
    rule = Constraint(lambda problem, plan: plan[0] == 0, name="n0 on the first")
    result = shardplan.place(shardplan.generate_graph(1), cluster="2xt4", constraints=[rule])
    shardplan.save(result, path := tmp_path / "plan.json")
    stored = shardplan.load(path)
    assert (stored.status, stored.constraints) == (Status.OPTIMAL, ("n0 on the first",))
    path.write_text(path.read_text().replace('"n0": "t4:0"', '"n0": "t4:1"'))
    assert shardplan.load(path).status is Status.FEASIBLE
    assert "n0 on the first, which a file cannot hold and was not checked" in cli("check", path)


def test_a_saved_plan_says_that_its_bound_is_for_added_constraints(solved, tmp_path):
    rule = Constraint(lambda problem, plan: plan[0] == 2, name="embed on the CPU")
    shardplan.save(shardplan.place(solved.problem, constraints=[rule]), tmp_path / "plan.json")
    assert "embed on the CPU" in shardplan.load(tmp_path / "plan.json").notes[0]


def test_solver_that_ignores_the_limit_is_stopped(solved):
    result = solve_with(lambda search: time.sleep(3600), solved.problem, time_limit=0.3)
    assert (result.status, result.plan) == (Status.FEASIBLE, ALL_ON_CPU)


def test_infeasible_plan_is_never_kept(solved):
    result = solve_with(lambda search: search.offer((0, 0, 0, 0), "liar"), solved.problem)
    assert result.plan == ALL_ON_CPU


def test_bound_above_a_known_plan_proves_nothing(solved):
    result = solve_with(lambda search: search.prove(1e9), solved.problem)
    assert result.status is Status.FEASIBLE
    assert result.bound < solved.objective


@pytest.mark.parametrize("method", ["auto", "cpsat", "mip"])
@pytest.mark.parametrize("contiguous", [False, True])
def test_added_constraint_binds_plans_baselines_and_bounds(method, contiguous):
    def holds(problem, plan):
        return plan[0] == 1

    rule = Constraint(holds, lambda model, on: model.add(on["n0", "d1"] == 1))
    for seed in range(6):
        problem = random_problem(seed, Objective.THROUGHPUT, contiguous, max_nodes=4)
        best = brute_force(problem, holds)
        result = shardplan.place(problem, method=method, constraints=[rule])
        assert result.status is (Status.INFEASIBLE if best is None else Status.OPTIMAL)
        assert result.objective == (best and pytest.approx(best, rel=1e-6))
        assert all(cost is None or cost >= best for cost in result.baselines.values())
