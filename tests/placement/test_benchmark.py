"""The format of the published placement benchmark."""

import csv
import itertools
import json
import random
import runpy
from pathlib import Path

import pytest

import shardplan
from shardplan.model.placement.evaluate import evaluate
from shardplan.planners.placement.benchmark_format import encode_split
from tests.conftest import EXAMPLES

INSTANCE = EXAMPLES / "benchmark.json"


def write(name, document):
    Path(name).write_text(json.dumps(document))
    return name


def split(*fpgas, cpu=()):
    return {"fpgas": [{"nodes": nodes} for nodes in fpgas], "cpus": [{"nodes": list(cpu)}]}


def test_a_split_is_scored_exported_and_improved(cli):
    # The backward nodes are left out, and follow their colour classes.
    write("given.json", split([1], [2, 3]))
    given = cli("place", INSTANCE, "--start", "given.json", "--method", "start", "--json")
    assert given["objective"] == (2 + 4) + (1 + 2) + 0.5 + 0.5
    best = cli("place", INSTANCE, "--start", "given.json", "-o", "plan.json", "--json")
    assert best["status"] == "optimal"
    assert best["objective"] < best["baselines"]["start"] == given["objective"]
    cli("export", "plan.json", "--format", "split", "-o", "best.json")
    assert json.loads(Path("best.json").read_text())["maxLoad"] == best["objective"]
    for start in ("best.json", "plan.json"):
        again = cli("place", INSTANCE, "--start", start, "--method", "start", "--json")
        assert again["objective"] == best["objective"]


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        (split([1], [2], [3]), 2, "3 accelerators, but there are 2"),
        (split([1, 2], [2, 3]), 2, "node 2 is listed twice"),
        (split([1, 2]), 2, "node '3' has no device"),
        (split([1, 2], [3, 99]), 2, "unknown node '99'"),
        (split([1, 2, 3]), 1, "fpga:0 needs"),
        (split([1, 12], [2, 3]), 1, "must share a device"),
    ],
)
def test_a_bad_split_is_refused_with_its_cause(cli, given, status, message):
    arguments = ("place", INSTANCE, "--start", write("given.json", given), "--method", "start")
    assert message in cli(*arguments, status=status)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d["nodes"].append(d["nodes"][0]), "two nodes are named '1'"),
        (lambda d: d["nodes"][1].update(size=-1), "nodes[1].size"),
        (lambda d: d["nodes"][1].update(fpgaLatency=float("nan")), "nodes[1].fpgaLatency"),
        (lambda d: d["edges"].append({"sourceId": 2, "destId": 1, "cost": 0.5}), "cycle"),
        (lambda d: d["edges"].append({"sourceId": 1, "destId": 3, "cost": 9}), "different costs"),
        (lambda d: d["edges"].append({"sourceId": 7, "destId": 3, "cost": 9}), "unknown node '7'"),
        (lambda d: d.pop("maxCPUs"), "maxCPUs: this key is required"),
        (lambda d: d.update(maxFPGAs=10**9), "maxFPGAs"),
    ],
)
def test_a_bad_instance_is_refused_with_its_place(cli, spoil, message):
    document = json.loads(INSTANCE.read_text())
    spoil(document)
    assert message in cli("place", write("bad.json", document), status=2)


@pytest.mark.parametrize("name", ["bert24", "resnet50"])
def test_the_experts_splits_score_as_published(shared, name):
    data = shared / "data" / "placement"
    rows = {row["instance"]: row for row in csv.DictReader((data / "reference.csv").open())}
    for kind in ("inference", "training"):
        instance = f"throughput-inputs/LayerGraphs/{name}_{kind}.json"
        expert = (
            data
            / "human-experts"
            / f"{name}_{kind if name == 'bert24' else 'inference'}_expert.json"
        )
        result = shardplan.place(data / instance, start=expert, method="start")
        assert result.objective == pytest.approx(float(rows[instance]["expert"]), rel=1e-5)


@pytest.mark.parametrize("objective", ["throughput", "latency"])
def test_the_evaluator_agrees_with_the_independent_checker(shared, objective):
    checker = runpy.run_path(str(shared / "checkers" / "score_placement.py"))
    path = shared / f"data/placement/{objective}-inputs/OperatorGraphs/bert_l-3_inference.json"
    instance, rng = json.loads(path.read_text()), random.Random(0)
    result = shardplan.place(path, objective=objective, method="dp")
    problem, agreed = result.problem, 0
    for _ in range(30):
        plan = list(result.plan)
        for members in rng.sample(problem.groups, 3):
            device = rng.randrange(problem.num_devices)
            for node in members:
                plan[node] = device
        verdict, written = evaluate(problem, tuple(plan)), None
        try:
            written = checker["score"](instance, encode_split(problem, tuple(plan)), objective)
        except checker["InfeasibleError"]:
            assert not verdict.feasible
        else:
            assert verdict.feasible
            assert verdict.cost == pytest.approx(written)
            agreed += 1
    assert agreed > 10


@pytest.mark.parametrize("method", ["auto", "cpsat", "mip"])
def test_a_backward_pass_may_not_reenter_a_stage_that_is_one_task(shared, method):
    checker = runpy.run_path(str(shared / "checkers" / "score_placement.py"))
    result = shardplan.place(INSTANCE, objective="latency", contiguous=True, method=method)
    instance, problem, scores = json.loads(INSTANCE.read_text()), result.problem, []
    for homes in itertools.product(range(problem.num_devices), repeat=len(problem.groups)):
        plan = tuple(homes[group] for group in problem.group_of)
        try:
            scores.append(checker["score"](instance, encode_split(problem, plan), "latency", True))
        except checker["InfeasibleError"]:
            assert not evaluate(problem, plan).feasible
    assert (result.status, result.objective, result.notes) == ("optimal", min(scores), ())
