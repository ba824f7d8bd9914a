"""Seeded random reshards: they run exactly, within their plans, and all methods agree."""

import json
import random

import numpy as np
import pytest

import shardplan
from shardplan.api.reshard_call import reshard
from shardplan.model.reshard.bounds import lower_bound
from shardplan.model.reshard.evaluate import step_costs
from shardplan.model.result import Status
from shardplan.planners.reshard.executor import apply_steps
from shardplan.planners.reshard.json_format import encode_problem
from shardplan.runtime.shard_check import sample
from shardplan.runtime.sharded_array import ShardedArray
from shardplan.runtime.simulator import Simulator
from tests.reshard.cases import checker, larger_tile, random_case, random_cluster, seeds


def solved(seed, even=False, **options):
    rng = random.Random(seed)
    case = random_case(rng, even)
    drawn = {
        "cluster": random_cluster(rng),
        "memory": int(larger_tile(case) * rng.choice([1.1, 1.3, 1.7, 2, 2, 3, 100])),
        "objective": rng.choice(["time", "bytes"]),
        "collectives_only": rng.random() < 0.4,
    }
    return reshard(case, **drawn | options)


@pytest.mark.parametrize("seed", seeds(60))
def test_a_plan_runs_bit_for_bit_within_its_memory(seed, tmp_path):
    result = solved(seed)
    assert not result.notes
    if result.status is Status.INFEASIBLE:
        assert not any(result.baselines.values())
        result = solved(seed, memory="1GB", collectives_only=False)
    problem = result.problem
    assert result.status is Status.OPTIMAL
    assert result.objective >= lower_bound(problem) * (1 - 1e-9)
    shardplan.save(result, tmp_path / "plan.json")
    assert shardplan.load(tmp_path / "plan.json").plan == result.plan

    array = sample(problem.shape, problem.dtype, np.random.default_rng(seed))
    simulator = Simulator(problem.cluster)
    source = ShardedArray.split(array, problem.source)
    moved = apply_steps(simulator, problem, result.plan, source)
    assert moved.same_bits(ShardedArray.split(array, problem.target))
    assert np.asarray(moved).tobytes() == array.tobytes()
    planned = result.evaluation.memory.values()
    assert all(m <= p for m, p in zip(simulator.usage.peak_memory, planned, strict=True))


@pytest.mark.parametrize("method", ["direct", "gather-then-slice", "dtensor", "pathways"])
def test_baselines_run_bit_for_bit(method):
    results = [solved(s, method=method, memory="1GB", collectives_only=False) for s in seeds(20)]
    planned = [result for result in results if result.plan is not None]
    assert len(planned) >= (5 if method == "dtensor" else len(results))
    assert all(shardplan.run(result).matches for result in planned)


@pytest.mark.parametrize("seed", seeds(30))
def test_the_independent_replay_accepts_the_transfers(seed, shared, tmp_path):
    result = solved(seed, even=True)
    if result.plan is None:
        result = solved(seed, even=True, memory="1GB", collectives_only=False)
    shardplan.export(result, "transfers", tmp_path / "transfers.json")
    trace = json.loads((tmp_path / "transfers.json").read_text())
    score = checker(shared)(encode_problem(result.problem), trace)
    costs = step_costs(result.problem, result.plan)
    assert score["peak_bytes"] == max(result.evaluation.memory.values())
    assert score["received_bytes"] == np.max(sum(cost.received for cost in costs))
    assert score["sent_bytes"] == np.max(sum(cost.sent for cost in costs))
    assert score["messages"] == sum(cost.messages for cost in costs)
    assert score["collectives_only"] or not result.problem.collectives_only


@pytest.mark.parametrize("method", ["cpsat", "mip"])
@pytest.mark.parametrize("seed", seeds(8))
def test_cold_solvers_agree_with_the_search(seed, method):
    searched, modelled = solved(seed), solved(seed, method=method, warm_start=False, workers=1)
    assert not modelled.notes
    assert modelled.status is searched.status
    assert modelled.objective == pytest.approx(searched.objective, rel=1e-6)
