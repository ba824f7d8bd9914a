"""Batches that really run, fail, are killed and resume."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardplan
from shardplan import read_history, read_results, run_batch
from tests.conftest import ROOT

SEEDS = list(range(6))
GATHER = {
    "shape": [8, 8],
    "dtype": "float32",
    "source": {"mesh": {"x": 2}, "spec": [["x"], []]},
    "target": {"mesh": {"x": 2}, "spec": [[], []]},
}
TWO_NODES = {
    "problem": {
        "nodes": {
            "intervals": [[0, 2], [1, 3]],
            "costs": [[1, 2], [1, 5]],
            "usages": [[30, 10], [50, 10]],
        },
        "edges": {"nodes": [], "costs": []},
    }
}


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def rows(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


class Stalling:
    """A suite of six seeds, of which seed 3 hangs on its first attempt."""

    def __init__(self, write_suite, folder):
        self.log, self.output = folder / "attempts.log", folder / "out"
        self.log.touch()
        parameters = {"log": str(self.log), "stall_at": 3}
        method = {"method": "tests.batch.methods:logged", "parameters": parameters}
        self.suite = write_suite(methods=method, seeds=SEEDS, options={"memory": "1TB"})

    def attempts(self):
        return [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()]

    def wait_for_stall(self, recorded):
        wait_for(lambda: len(list(self.output.glob("runs/*.json"))) >= recorded)
        return wait_for(lambda: dict(self.attempts()).get(3))

    def assert_only_the_stalled_run_was_repeated(self):
        assert Counter(seed for seed, _ in self.attempts()) == Counter([*SEEDS, 3])
        found = [(int(row["seed"]), row["status"]) for row in rows(self.output)]
        assert found == [(seed, "feasible") for seed in SEEDS]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_batch_resumes(write_suite, tmp_path, stop):
    batch = Stalling(write_suite, tmp_path)
    command = [sys.executable, "-m", "shardplan", "batch", batch.suite, "-o", batch.output]
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        stalled = batch.wait_for_stall(recorded=3)
        with pytest.raises(shardplan.InputError, match="another batch"):
            run_batch(batch.suite, batch.output)
    finally:
        os.killpg(process.pid, stop)
    assert process.wait() != 0
    wait_for(lambda: is_gone(stalled))
    assert list(read_results(batch.output)["seed"]) == [0, 1, 2]

    state = run_batch(batch.suite, batch.output)
    assert (state.reused, state.ran) == (3, 3)
    batch.assert_only_the_stalled_run_was_repeated()


def test_a_batch_survives_a_killed_dask_worker(write_suite, tmp_path):
    distributed = pytest.importorskip("distributed")
    batch = Stalling(write_suite, tmp_path)
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with (
        ThreadPoolExecutor() as threads,
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
    ):
        address = cluster.scheduler_address
        running = threads.submit(run_batch, batch.suite, batch.output, scheduler=address)
        stalled = batch.wait_for_stall(recorded=4)
        worker = psutil.Process(stalled).parent().parent()
        assert worker.pid in [nanny.pid for nanny in cluster.workers.values()]
        worker.kill()
        assert running.result().ran == len(SEEDS)
    wait_for(lambda: is_gone(stalled))
    batch.assert_only_the_stalled_run_was_repeated()


def test_failures_become_rows_and_the_rest_go_on(cli, write_suite, tmp_path):
    def misbehaving(how, **options):
        method = "tests.batch.methods:misbehaving"
        return {"method": method, "label": how, "parameters": {"how": how}, "options": options}

    (tmp_path / "broken.json").write_text("{")
    broken = {"method": "greedy", "label": "bad input", "options": {"stats": "broken.json"}}
    methods = [*map(misbehaving, ["crash", "hoard", "interrupt", "raise"]), broken, "greedy"]
    suite = write_suite(methods=methods, limits={"memory": "500MB"})
    cli("batch", suite, "-o", "out")

    results = read_results(tmp_path / "out").set_index("method")
    assert results["status"].to_dict() == {
        "crash": "crash",
        "hoard": "out-of-memory",
        "interrupt": "error",
        "raise": "error",
        "bad input": "error",
        "greedy": "feasible",
    }
    assert "signal 9" in results.at["crash", "reason"]
    assert results.at["raise", "reason"].endswith("ZeroDivisionError: a slip")
    assert results.at["hoard", "peak_memory"] > 500e6 > results.at["greedy", "peak_memory"]
    record = json.loads((tmp_path / f"out/runs/{results.at['raise', 'run']}.json").read_text())
    assert "about to raise" in record["log"] and "Traceback" in record["log"]

    def pending(*flags):
        return cli("batch", suite, "-o", "out", "--dry-run", "--json", *flags)["pending"]

    assert (pending(), pending("--retry"), pending("--redo", "greedy")) == (0, 5, 1)


@pytest.mark.parametrize(
    ("command", "input", "content", "share", "capacity"),
    [
        # The target's tile is the whole array of 256 bytes.
        ("reshard", {"cases": True}, [GATHER], "200%", 512),
        # The two nodes are live together, and use at most 30 and 50.
        ("shard", {}, TWO_NODES, "50%", 40),
    ],
)
def test_other_planners(write_suite, tmp_path, command, input, content, share, capacity):
    (tmp_path / "input.json").write_text(json.dumps(content))
    input = input | {"path": "input.json", "options": {"memory": share}}
    run_batch(write_suite(command=command, inputs=input, methods="auto"), tmp_path / "out")
    (row,) = rows(tmp_path / "out")
    assert (row["status"], int(row["capacity"])) == ("optimal", capacity)
    shardplan.write_report(tmp_path / "out" / row["plan"], tmp_path / "plot.svg", plot="memory")
    assert "capacity" in (tmp_path / "plot.svg").read_text()


def test_a_run_that_hangs_is_killed(write_suite, tmp_path):
    method = {"method": "tests.batch.methods:misbehaving", "parameters": {"how": "hang"}}
    run_batch(write_suite(methods=method, limits={"time": 0.2}), tmp_path / "out")
    (row,) = rows(tmp_path / "out")
    assert (row["status"], row["reason"]) == ("timeout", "killed after 0.2 s")


def test_a_run_keeps_its_plan_and_history_until_it_is_redone(write_suite, tmp_path):
    folder = tmp_path / "out"
    suite = write_suite(
        inputs=[{"path": "a.json", "label": "=1+1"}, {"generate": {"nodes": 5}}],
        methods=["greedy", "cpsat"],
        options={"cluster": "2xt4+cpu", "memory": "60%", "workers": 1},
    )
    run_batch(suite, folder)
    before = read_results(folder)
    run = before.iloc[1]
    plan = shardplan.load(folder / run["plan"])
    assert (run["status"], run["objective"]) == ("optimal", plan.objective)
    # On one device: 21 GB held, and tensors of 16, 8 and 8 MB live while `right` runs.
    assert run["capacity"] == plan.problem.capacities[0] == 0.6 * 21.032e9
    assert read_history(folder).groupby("run")["bound"].last()[run["run"]] == plan.bound
    assert "ortools" in run["versions"]
    assert rows(folder)[0]["input"] == "'=1+1"
    assert read_results(folder / "results.csv")["input"][0] == "=1+1"

    assert run_batch(suite, folder, redo=["cpsat"], only={"input": "=1+1"}).ran == 1
    after = read_results(folder)
    assert list(after["plan"] == before["plan"]) == [True, False, True, True]
    assert sorted(after["plan"]) == sorted(f"plans/{p.name}" for p in folder.glob("plans/*"))
