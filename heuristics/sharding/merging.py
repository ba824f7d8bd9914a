"""Merges each variable into a neighbour whose label leaves it no choice.

Compilers tie the copies of a repeated layer together in this way, so most variables go.
"""

import numpy as np

from shardplan.heuristics.sharding.cost_network import CostNetwork
from shardplan.heuristics.sharding.grouping import Grouping
from shardplan.model.arrays import Ints
from shardplan.model.sharding.ragged import offsets, positions


def merged(network: CostNetwork) -> CostNetwork:
    """The same plans at the same costs. Variables with a single value become one, too."""
    while True:
        grouping = _with_chains_followed(_followers(network))
        if len(grouping.sizes) == len(network.sizes):
            return network
        network = network.contracted(grouping)


def _followers(network: CostNetwork) -> Grouping:
    """Puts each variable in the group of a neighbour that forces it, or else in its own."""
    sizes, count = network.sizes, len(network.sizes)
    leaders = np.arange(count)
    settled = np.flatnonzero(sizes == 1)
    leaders[settled] = settled[:1]
    answers: dict[int, Ints] = {}
    allowed = np.isfinite(network.tables)
    pairs = np.add.reduceat(allowed, network.table_starts[:-1])
    for edge in np.flatnonzero(pairs <= sizes[network.edges].max(axis=1, initial=0)).tolist():
        (leader, follower), table = network.edges[edge].tolist(), np.isfinite(network.table(edge))
        # The larger variable leads, or else the earlier one, which rules out cycles.
        if sizes[leader] < sizes[follower]:
            leader, follower, table = follower, leader, table.T
        if leaders[follower] == follower and np.count_nonzero(table.any(axis=1)) == pairs[edge]:
            leaders[follower], answers[follower] = leader, table.argmax(axis=1)
    lengths = sizes[leaders]
    labels, rows = positions(lengths), offsets(lengths)
    for follower, answer in answers.items():
        labels[rows[follower] : rows[follower + 1]] = answer
    return Grouping(leaders, sizes, labels + np.repeat(network.starts[:-1], lengths))


def _with_chains_followed(grouping: Grouping) -> Grouping:
    """Passes each variable on to the head of its chain of leaders, and numbers only those."""
    while (grouping.groups[grouping.groups] != grouping.groups).any():
        grouping = grouping.then(grouping)
    heads, groups = np.unique(grouping.groups, return_inverse=True)
    return Grouping(groups, grouping.sizes[heads], grouping.entries)
