"""A network's edges, laid out for the compiled loops."""

from typing import NamedTuple

import numpy as np

from shardplan.heuristics.sharding.cost_network import Network
from shardplan.model.sharding.ragged import Floats, Ints, Mask, offsets


class Arcs(NamedTuple):
    """Every edge seen from both ends, as *arcs* from a variable to a neighbour.

    Attributes
    ----------
    starts
        The network's own: variable `v` has the values `starts[v]:starts[v + 1]`.
    firsts
        Variable `v` has the arcs `firsts[v]:firsts[v + 1]`.
    neighbours, twins, forbids
        For each arc: where it leads, the arc back, and whether its table has an infinite entry.
    slots
        Where each arc's row starts in an array with a figure per arc and value of its variable.
    table_starts, tables
        Each arc's table has a row per label of the neighbour and a column per label of its own.
    """

    starts: Ints
    firsts: Ints
    neighbours: Ints
    twins: Ints
    forbids: Mask
    slots: Ints
    table_starts: Ints
    tables: Floats

    @classmethod
    def of(cls, network: Network) -> "Arcs":
        ends = np.argsort(network.edges.ravel(), kind="stable")
        edges, is_head = np.divmod(ends, 2)
        own, neighbours = network.edges[edges, is_head], network.edges[edges, 1 - is_head]
        tables = [
            network.table(edge).ravel("C" if head else "F")
            for edge, head in zip(edges.tolist(), is_head.tolist(), strict=True)
        ]
        dearest = np.maximum.reduceat(network.tables, network.table_starts[:-1])
        return cls(
            starts=network.starts,
            firsts=offsets(np.bincount(own, minlength=len(network.sizes))),
            neighbours=neighbours,
            twins=np.argsort(ends)[ends ^ 1],
            forbids=np.isinf(dearest)[edges],
            slots=offsets(network.sizes[own]),
            table_starts=offsets(network.sizes[own] * network.sizes[neighbours]),
            tables=np.concatenate([np.empty(0), *tables]),
        )
