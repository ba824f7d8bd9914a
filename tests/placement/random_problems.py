"""Seeded small placement problems at real magnitudes, and their optima by exhaustive search."""

import itertools
import math
import os
import random

import numpy as np
import pytest

from shardplan.model.hardware.cluster import Cluster
from shardplan.model.hardware.device import Device, Link
from shardplan.model.placement.evaluate import evaluate
from shardplan.model.placement.memory import peak_memory
from shardplan.model.placement.problem import (
    Memory,
    Node,
    Objective,
    PlacementProblem,
    Tasks,
    Tensor,
    Transfers,
    Workload,
)

SEEDS = range(int(os.environ.get("SHARDPLAN_SEEDS", 8)))

every_kind = pytest.mark.parametrize(
    ("objective", "contiguous", "staged"),
    [(o, c, s) for o in Objective for c in (False, True) for s in (False, True)],
)


def random_problem(seed, objective, contiguous, staged=False, max_nodes=6):
    rng = random.Random(f"{seed} {objective} {contiguous} {staged}")
    n, num_devices = rng.randint(2, max_nodes), rng.randint(2, 3)
    top = 2 ** rng.choice([6, 20, 31, 35, 40])
    alike = rng.random() < 0.5
    has_cpu = rng.random() < 0.6

    def some_nodes(first):
        return tuple(
            sorted(rng.sample(range(first, n), rng.randint(min(1, n - first), min(3, n - first))))
        )

    tensors = [
        Tensor(
            f"t{v}",
            v,
            some_nodes(v + 1) if rng.random() < 0.85 else (),
            is_output=rng.random() < 0.3,
        )
        for v in range(n)
    ]
    tensors += [
        Tensor(f"w{i}", None, some_nodes(0), resident=True) for i in range(rng.randint(0, 4))
    ]
    tensors.append(Tensor("input", None, some_nodes(0)))

    def workload(name):
        times = np.array(
            [[10 ** rng.uniform(-5, -2) for _ in range(num_devices)] for _ in range(n)]
        )
        if alike:
            times[:, 1] = times[:, 0]
        if rng.random() < 0.3:
            times[rng.randrange(n), rng.randrange(num_devices)] = math.inf

        def sizes(count, chance):
            return np.array([rng.randint(0, top) * (rng.random() < chance) for _ in range(count)])

        copies = np.array([10 ** rng.uniform(-5, -2) for _ in tensors])
        return Workload(
            times,
            sizes(len(tensors), 0.9),
            sizes(n, 0.4),
            sizes(n, 0.2),
            copies,
            name,
            rng.choice([1, 0.3, 7]),
        )

    def link():
        return Link(top * 10 ** rng.uniform(2, 4), rng.choice([0, 1e-5]))

    fields = {
        "nodes": tuple(Node(f"n{v}") for v in range(n)),
        "tensors": tuple(tensors),
        "workloads": tuple(workload(name) for name in "ab"[: rng.choice([1, 1, 2])]),
        "colocated": (tuple(rng.sample(range(n), 2)),) if rng.random() < 0.3 else (),
        "objective": objective,
        "contiguous": contiguous,
        "memory": rng.choice([Memory.LIVE, Memory.LIVE, Memory.RESIDENT]),
        "transfers": Transfers.STAGED if staged else Transfers.DIRECT,
        "tasks": Tasks.VISIT if staged else Tasks.NODE,
        "io_device": num_devices - 1 if has_cpu and not staged else None,
    }
    unlimited = PlacementProblem(
        Cluster(tuple(Device(f"d{d}") for d in range(num_devices))), **fields
    )

    def capacity():
        # Exactly the need of some set of nodes, or one byte less: where rounding goes wrong.
        need = peak_memory(unlimited, rng.sample(range(n), rng.randint(n // 2, n)))
        return max(0, need - rng.randint(0, 1))

    shared = (capacity(), link())
    devices = []
    for d in range(num_devices):
        memory, bus = shared if alike else (capacity(), link())
        is_cpu = has_cpu and d == num_devices - 1
        devices.append(
            Device(f"d{d}", "cpu" if is_cpu else "gpu", memory=None if is_cpu else memory, bus=bus)
        )
    return PlacementProblem(Cluster(tuple(devices)), **fields)


def brute_force(problem, holds=lambda problem, plan: True):
    """The least cost of any feasible placement, or None."""
    plans = itertools.product(range(problem.num_devices), repeat=problem.num_nodes)
    verdicts = (evaluate(problem, plan) for plan in plans if holds(problem, plan))
    return min((verdict.cost for verdict in verdicts if verdict.feasible), default=None)
