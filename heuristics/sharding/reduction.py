"""Shrinks a network without losing its best plans."""

import numpy as np

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.consistency import make_consistent
from shardplan.heuristics.sharding.dominance import strike_dominated
from shardplan.model.sharding.budget import Budget
from shardplan.model.sharding.network import Grouping, Network
from shardplan.model.sharding.ragged import offsets, positions, spans, totals

_WORTHWHILE = 0.03


def reduced(network: Network, dominance: bool = True) -> Network | None:
    """None if no plan exists. Without `dominance`, every feasible plan is kept."""
    while True:
        before = len(network.costs)
        network = merged(network)
        arcs, budget = Arcs.of(network), Budget(network)
        alive = np.isfinite(network.costs) & ~budget.oversized()
        if not totals(network.variables, alive, len(network.sizes)).all():
            return None
        if not make_consistent(arcs, alive):
            return None
        if dominance:
            strike_dominated(arcs, budget, alive)
            make_consistent(arcs, alive)
        if not alive.all():
            network = network.restricted(alive)
        if len(network.costs) >= (1 - _WORTHWHILE) * before:
            return network


def merged(network: Network) -> Network:
    """Folds each variable into a neighbour whose label leaves it no choice, until none is left."""
    while (grouping := _followers(network)) is not None:
        network = network.contracted(grouping)
    return network


def _followers(network: Network) -> Grouping | None:
    sizes, starts, count = network.sizes, network.starts, len(network.sizes)
    # Leaders rank before their followers, which rules out cycles.
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    sides = (ranks[network.edges[:, 0]] > ranks[network.edges[:, 1]]).astype(np.int64)
    every = np.arange(len(sides))
    leads, follows = network.edges[every, sides], network.edges[every, 1 - sides]
    finite = np.isfinite(network.tables)
    sparse = np.add.reduceat(finite, network.table_starts[:-1]) <= sizes[leads]

    # The allowed pairs of the sparse edges.
    entries = np.flatnonzero(finite & np.repeat(sparse, np.diff(network.table_starts)))
    edges = np.searchsorted(network.table_starts, entries, side="right") - 1
    rows, columns = np.divmod(entries - network.table_starts[edges], sizes[network.edges[edges, 1]])
    leading, following = np.where(sides[edges], (columns, rows), (rows, columns))
    slots = offsets(sizes[leads])
    answers = np.zeros(slots[-1], np.int64)
    answers[slots[edges] + leading] = following
    options = np.bincount(slots[edges] + leading, minlength=slots[-1])
    forcing = np.flatnonzero(sparse & (np.maximum.reduceat(options, slots[:-1]) <= 1))

    leaders = np.arange(count)
    settled = np.flatnonzero(sizes == 1)
    leaders[settled] = settled[:1]
    forcing = forcing[sizes[follows[forcing]] > 1]
    forcing = forcing[np.argsort(ranks[leads[forcing]], kind="stable")]
    followers, best = np.unique(follows[forcing], return_index=True)
    forcing = forcing[best]
    leaders[followers] = leads[forcing]
    if (leaders == np.arange(count)).all():
        return None
    lengths = sizes[leaders]
    labels = positions(lengths)
    own = lengths[followers]
    labels[spans(offsets(lengths)[followers], own)] = answers[spans(slots[forcing], own)]
    grouping = Grouping(leaders, sizes, labels + np.repeat(starts[:-1], lengths))
    while (grouping.groups[grouping.groups] != grouping.groups).any():
        grouping = grouping.then(grouping)
    roots, groups = np.unique(grouping.groups, return_inverse=True)
    return Grouping(groups, sizes[roots], grouping.entries)
