"""Solving from a pool, from threads and without fork, with any kind of callback."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardplan
from shardplan import Constraint, Status
from shardplan.solvers.core import child, fork_server, pickling
from tests.conftest import EXAMPLES, STORED

PROBLEM = EXAMPLES / "problem.json"
SETTINGS = {"device": "set by the test"}

SCRIPT = f"""
import json, os, sys, threading
{{before}}
import psutil, shardplan
forks = []
rule = shardplan.Constraint(
    lambda problem, plan: plan[0] == 2, lambda model, on: model.add(on["embed", "cpu"] == 1)
)
def solve():
    result = shardplan.place({str(PROBLEM)!r}, method="cpsat", warm_start=False, constraints=[rule])
    return result.status, result.objective, result.notes[1:], forks
{{after}}
"""


@pytest.fixture(scope="module")
def optimum():
    rule = Constraint(lambda problem, plan: plan[0] == 2)
    return shardplan.place(PROBLEM, constraints=[rule]).objective


@pytest.fixture
def on_server(monkeypatch):
    monkeypatch.setattr(child, "can_fork", lambda: False)


def run_script(tmp_path, after, before=""):
    """The script has no main guard."""
    (tmp_path / "script.py").write_text(SCRIPT.format(before=before, after=after))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, tmp_path / "script.py"]
    outcome = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    return json.loads(outcome.stdout)


def test_only_a_process_with_one_thread_and_no_jax_is_forked(tmp_path, optimum):
    after = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(1) as pool:
    found = [pool.apply(solve)]
while psutil.Process().num_threads() > 1:
    pass
os.register_at_fork(before=lambda: forks.append(psutil.Process().num_threads()))
found.append(solve())
sys.modules["jax"] = sys
found.append(solve())
del sys.modules["jax"]
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(json.dumps([*found, solve()]))
"""
    in_pool, *others = run_script(tmp_path, after)
    assert in_pool == ["optimal", optimum, [], []]
    assert others == [["optimal", optimum, [], [1]]] * 3


def test_the_planners_need_nothing_of_posix(tmp_path, optimum):
    before = "import subprocess, multiprocessing, psutil, tempfile, pandas\n"
    before += "del os.fork, os.register_at_fork; sys.modules.update(fcntl=None, resource=None)"
    after = f"""
for call, name in (shardplan.reshard, "reshard.json"), (shardplan.shard, "sharding.json"):
    shardplan.save(call({str(EXAMPLES)!r} + "/" + name), {str(tmp_path / "plan.json")!r})
print(json.dumps(solve()))
"""
    note = "the solver ran in the caller's process, since this system cannot fork"
    assert run_script(tmp_path, after, before) == ["optimal", optimum, [note], []]


def test_threads_solve_side_by_side():
    def solve(memory):
        return shardplan.place(PROBLEM, memory=memory, method="cpsat", warm_start=False).objective

    memories = ["8GB", "16GB"] * 2
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(solve, memories)) == [solve(memory) for memory in memories]


def on_the_set_device(problem, plan):
    return problem.cluster.names[plan[0]] == SETTINGS["device"]


def test_a_callback_sees_its_modules_globals_as_they_are_now(on_server, monkeypatch, optimum):
    monkeypatch.setitem(SETTINGS, "device", "cpu")
    result = shardplan.place(PROBLEM, warm_start=False, constraints=[Constraint(on_the_set_device)])
    assert (result.status, result.objective, result.notes[1:]) == (Status.OPTIMAL, optimum, ())


def refuse():
    raise RuntimeError("not here")


class OneWay:
    def __reduce__(self):
        return refuse, ()


@pytest.mark.parametrize(("held", "verb"), [(threading.Lock(), "pickled"), (OneWay(), "unpickled")])
def test_a_callback_that_cannot_travel_runs_here(on_server, optimum, held, verb):
    rule = Constraint(lambda problem, plan: held and plan[0] == 2)
    result = shardplan.place(PROBLEM, warm_start=False, constraints=[rule])
    assert (result.status, result.objective) == (Status.OPTIMAL, optimum)
    assert f"in the caller's process, since a constraint cannot be {verb}" in result.notes[1]


@pytest.mark.parametrize("path", sorted(STORED.glob("*.plan.json")), ids=lambda path: path.name)
def test_every_kind_of_problem_travels(path):
    result = shardplan.load(path)
    problem, plan = pickling.loads(pickling.dumps((result.problem, result.plan), False))
    assert shardplan.check(shardplan.Result(result.planner, problem, result.status, plan)) == (
        result.evaluation
    )


def test_a_server_is_reused_and_replaced_when_it_dies(on_server):
    def servers():
        assert shardplan.place(PROBLEM, warm_start=False).status is Status.OPTIMAL
        return [p for p in psutil.Process().children() if fork_server.__name__ in p.cmdline()]

    fork_server.close_all()
    (first,) = servers()
    assert servers() == [first]
    assert psutil.wait_procs(first.children(), timeout=60)[1] == []
    first.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    (second,) = servers()
    assert second != first
