"""A network's edges, laid out for the compiled loops."""

from typing import NamedTuple

import numpy as np

from shardplan.model.sharding.network import Network
from shardplan.model.sharding.ragged import Floats, Ints, Mask, offsets, positions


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
        sizes = network.sizes
        order = np.argsort(network.edges.ravel(), kind="stable")
        edges, sides = np.divmod(order, 2)
        own, neighbours = network.edges[edges, sides], network.edges[edges, 1 - sides]
        widths, heights = sizes[own], sizes[neighbours]
        down, across = np.where(sides, widths, 1), np.where(sides, 1, heights)
        rows = np.repeat(network.table_starts[edges], heights)
        rows += positions(heights) * np.repeat(down, heights)
        entries = positions(np.repeat(widths, heights)) * np.repeat(across, heights * widths)
        entries += np.repeat(rows, np.repeat(widths, heights))
        dearest = np.maximum.reduceat(network.tables, network.table_starts[:-1])
        return cls(
            network.starts,
            offsets(np.bincount(own, minlength=len(sizes))),
            neighbours,
            np.argsort(order)[order ^ 1],
            np.isinf(dearest)[edges],
            offsets(widths),
            offsets(heights * widths),
            network.tables[entries],
        )
