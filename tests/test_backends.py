"""What both solvers promise about any linear model."""

import itertools
import random

import pytest

from shardplan.model.result import Limits
from shardplan.solvers.core.backend import Request
from shardplan.solvers.core.exact import BACKENDS
from shardplan.solvers.core.linear import ZERO, LinearModel, weighted_sum


@pytest.mark.parametrize("method", BACKENDS)
@pytest.mark.parametrize("penalty", [4 * 10**10, 4 * 10**13, 4 * 10**14])
def test_one_huge_cost_does_not_lift_the_bound_above_the_optimum(method, penalty):
    """Items must cover a need, or else the penalty is paid."""
    for seed in range(15):
        rng, model = random.Random(seed), LinearModel()
        *items, gives_up = (model.boolean() for _ in range(11))
        sizes = weighted_sum((rng.randint(10, 99), item) for item in items)
        costs = weighted_sum((rng.randint(100, 200), item) for item in items)
        need = model.upper(sizes) // 2
        model.at_most(ZERO + need, sizes + gives_up * need)
        model.objective = costs + gives_up * penalty
        picks = itertools.product((0, 1), repeat=len(items))
        best = min(costs.value(pick) for pick in picks if sizes.value(pick) >= need)
        assert BACKENDS[method](Request(model, Limits(workers=1))).bound <= best, seed
