"""A network's edges, laid out for the compiled loops."""

from typing import NamedTuple

import numpy as np

from shardplan.heuristics.sharding.cost_network import CostNetwork
from shardplan.model.arrays import Floats, Ints, Mask
from shardplan.model.sharding.ragged import offsets


class Arcs(NamedTuple):
    """Every edge seen from both ends, as *arcs* from a variable to a neighbour.

    Attributes
    ----------
    starts
        Variable `v` has the values `starts[v]:starts[v + 1]`.
    firsts
        Variable `v` has the arcs `firsts[v]:firsts[v + 1]`.
    neighbours, reverse, forbids
        For each arc: where it leads, the arc back, and whether its table has an infinite entry.
    slots
        Where each arc's row starts in an array with a figure per arc and value of its variable.
    table_starts, tables
        Each arc's table has a row per label of the neighbour, and a column per label at its start.
    """

    starts: Ints
    firsts: Ints
    neighbours: Ints
    reverse: Ints
    forbids: Mask
    slots: Ints
    table_starts: Ints
    tables: Floats

    @classmethod
    def of(cls, network: CostNetwork) -> "Arcs":
        ends = np.argsort(network.edges.ravel(), kind="stable")
        edges, is_head = np.divmod(ends, 2)
        variables, neighbours = network.edges[edges, is_head], network.edges[edges, 1 - is_head]
        tables = [
            network.table(edge).ravel("C" if head else "F")
            for edge, head in zip(edges.tolist(), is_head.tolist(), strict=True)
        ]
        dearest = np.maximum.reduceat(network.tables, network.table_starts[:-1])
        return cls(
            starts=network.starts,
            firsts=offsets(np.bincount(variables, minlength=len(network.sizes))),
            neighbours=neighbours,
            reverse=np.argsort(ends)[ends ^ 1],
            forbids=np.isinf(dearest)[edges],
            slots=offsets(network.sizes[variables]),
            table_starts=offsets(network.sizes[variables] * network.sizes[neighbours]),
            tables=np.concatenate([np.empty(0), *tables]),
        )
