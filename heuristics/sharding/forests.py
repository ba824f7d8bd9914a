"""Local search whose moves relabel a whole forest at once, exactly."""

import numpy as np
from numpy.random import Generator

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.sharding.ragged import Floats, Ints

_UNSEEN, _TAKEN, _BARRED = -1, -2, -3


def polished(arcs: Arcs, costs: Floats, labels: Ints, random: Generator, moves: int) -> Ints:
    """Labels that are no dearer at these costs. Memory counts only through the costs."""
    labels = labels.copy()
    for _ in range(moves):
        _relabel(arcs, costs, labels, random.permutation(len(labels)), random.random(len(labels)))
    return labels


@kernel
def _relabel(arcs: Arcs, costs: Floats, labels: Ints, roots: Ints, dice: Floats) -> None:
    """Grows trees without chords from `roots`, and gives them their best labels beside the rest."""
    starts, tables, count = arcs.starts, arcs.tables, len(arcs.starts) - 1
    links = np.full(count, _UNSEEN)
    parents = np.full(count, -1)
    order, frontier = np.empty(count, np.int64), np.empty(count, np.int64)
    taken = drawn = 0
    for root in roots:
        if links[root] != _UNSEEN:
            continue
        frontier[0], waiting = root, 1
        while waiting:
            pick = int(dice[drawn] * waiting)
            variable, waiting, drawn = frontier[pick], waiting - 1, drawn + 1
            frontier[pick] = frontier[waiting]
            if links[variable] == _BARRED:
                continue
            order[taken], parents[variable], links[variable] = variable, links[variable], _TAKEN
            taken += 1
            for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
                neighbour = arcs.neighbours[arc]
                if links[neighbour] == _UNSEEN:
                    links[neighbour], frontier[waiting] = arc, neighbour
                    waiting += 1
                elif links[neighbour] != _TAKEN:
                    links[neighbour] = _BARRED

    scores = costs.copy()
    for turn in range(taken - 1, -1, -1):
        variable = order[turn]
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            if links[arcs.neighbours[arc]] != _TAKEN:
                row = arcs.table_starts[arc] + labels[arcs.neighbours[arc]] * size
                for label in range(size):
                    scores[first + label] += tables[row + label]
        if parents[variable] >= 0:
            arc = arcs.twins[parents[variable]]
            parent, row = arcs.neighbours[arc], arcs.table_starts[arc]
            for value in range(starts[parent], starts[parent + 1]):
                best = np.inf
                for label in range(np.uint64(size)):
                    best = min(
                        best, tables[np.uint64(row) + label] + scores[np.uint64(first) + label]
                    )
                scores[value] += best
                row += size
    for turn in range(taken):
        variable = order[turn]
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        if parents[variable] >= 0:
            arc = arcs.twins[parents[variable]]
            row = arcs.table_starts[arc] + labels[arcs.neighbours[arc]] * size
            for label in range(size):
                scores[first + label] += tables[row + label]
        for label in range(size):
            if scores[first + label] < scores[first + labels[variable]]:
                labels[variable] = label
