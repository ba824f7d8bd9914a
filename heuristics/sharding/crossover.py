"""Partition crossover (Whitley, Hains and Howe, 2009) and fusion moves (Lempitsky et al., 2010).

The variables on which two plans differ fall into connected components. No edge joins two of them,
so each component can take its labels from whichever plan is cheaper there. Fusion extends this to
several plans, as a small problem of the same kind.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from shardplan.heuristics.sharding.cost_network import CostNetwork
from shardplan.heuristics.sharding.grouping import Grouping
from shardplan.model.arrays import Floats, Ints, Mask
from shardplan.model.sharding.ragged import totals


def best_mix(network: CostNetwork, costs: Floats, first: Ints, second: Ints) -> Ints:
    """Takes each connected difference from the labelling in which it is cheaper at these costs."""
    differs, values = first != second, network.starts[:-1]
    tails, heads = network.edges.T
    parts = _components(network, differs[tails] & differs[heads])
    edge_parts = parts[np.where(differs[tails], tails, heads)]

    def part_costs(labels: Ints) -> Floats:
        sums: Floats = totals(parts, costs[values + labels], len(parts))
        sums += totals(edge_parts, network.edge_costs(labels), len(parts))
        return sums

    return np.where((part_costs(second) < part_costs(first))[parts], second, first)


def fusion(network: CostNetwork, parents: Ints) -> Grouping:
    """Offers each variable its label in any parent, which are the rows of `parents`.

    Neighbours on which the parents agree and disagree alike form one group.
    """
    patterns = (parents[:, None] == parents).argmax(axis=0).T
    tails, heads = network.edges.T
    parts = _components(network, (patterns[tails] == patterns[heads]).all(axis=1))
    distinct = patterns == np.arange(len(parents))
    counts = distinct.sum(axis=1)
    _, leaders, groups = np.unique(
        np.where(counts > 1, parts, -1), return_index=True, return_inverse=True
    )
    return Grouping(groups, counts[leaders], (network.starts[:-1] + parents).T[distinct])


def _components(network: CostNetwork, joins: Mask) -> Ints:
    tails, heads = network.edges[joins].T
    graph = coo_array((np.ones(len(tails)), (tails, heads)), shape=(len(network.sizes),) * 2)
    return connected_components(graph, directed=False)[1].astype(np.int64)
