"""The dynamic program against exhaustive search. SHARDPLAN_SEEDS=500 makes it a long campaign."""

import os
from dataclasses import replace

import numpy as np
import pytest

from shardplan.model.placement.bounds import obstacle
from shardplan.model.placement.evaluate import evaluate
from shardplan.model.placement.problem import Objective
from shardplan.model.result import Limits, Status
from shardplan.solvers.core.search import Search
from shardplan.solvers.placement import node_sweep as sweep
from tests.placement.random_problems import brute_force, random_problem

SEEDS = range(5 * int(os.environ.get("SHARDPLAN_SEEDS", 8)))


def with_one_limit(problem):
    """Limits only the first device, and gives all workloads the first one's resident bytes."""
    first, *others = problem.cluster.devices
    devices = (first, *(replace(device, memory=None) for device in others))
    resident, base = [tensor.resident for tensor in problem.tensors], problem.workloads[0]
    workloads = tuple(
        replace(work, held=base.held, sizes=np.where(resident, base.sizes, work.sizes))
        for work in problem.workloads
    )
    return replace(problem, cluster=replace(problem.cluster, devices=devices), workloads=workloads)


def swept(problem):
    search = Search(problem, evaluate, Limits())
    if not obstacle(problem):
        sweep.node_sweep(search)
    assert not search.notes
    return search


@pytest.mark.parametrize("first_width", [1, 256])
def test_sweep_agrees_with_brute_force(monkeypatch, first_width):
    monkeypatch.setattr(sweep, "_FIRST_WIDTH", first_width)
    for seed in SEEDS:
        problem = with_one_limit(random_problem(seed, Objective.SERIAL, False))
        best, search = brute_force(problem), swept(problem)
        assert search.status is (Status.UNKNOWN if best is None else Status.OPTIMAL), seed
        assert best is None or search.cost == pytest.approx(best, rel=1e-6), seed


@pytest.mark.parametrize("contiguous", [False, True])
def test_bound_holds_where_sweep_is_not_exact(contiguous):
    for seed in SEEDS:
        problem = random_problem(seed, Objective.SERIAL, contiguous)
        problem = with_one_limit(problem) if contiguous else problem
        if (best := brute_force(problem)) is not None:
            assert swept(problem).bound <= best * (1 + 1e-9), seed
