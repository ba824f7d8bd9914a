"""Calls each compiled loop on a tiny network, so that numba compiles or loads it."""

import numpy as np

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.cost_network import CostNetwork
from shardplan.heuristics.sharding.forests import polished
from shardplan.heuristics.sharding.kernel import always_compiled
from shardplan.heuristics.sharding.message_passing import Messages
from shardplan.heuristics.sharding.reduction import reduced
from shardplan.model.sharding.problem import ShardingProblem


def warm_up() -> None:
    pairs = [[0, 1], [1, 0]]
    problem = ShardingProblem.from_rows(pairs, pairs, [[0, 1]] * 2, [[0, 1]], [[0, 3, 3, 0]], 1)
    network = CostNetwork.of(problem)
    arcs = Arcs.of(network)
    messages = Messages(arcs)
    with always_compiled():
        reduced(network)
        messages.improve(network.costs, rounds=1)
        polished(arcs, network.costs, messages.labels(network.costs), np.random.default_rng(0), 1)
