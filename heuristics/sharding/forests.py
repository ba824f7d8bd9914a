"""Block coordinate descent on random forests (Thuerck et al., 2016).

With all other labels held fixed, the variables of a forest, whose edges form no cycle, can be given
their best labels exactly, by dynamic programming from the leaves to the roots. Each move grows a
random forest and does that, so it can change many labels that would not pay to change one by one.
"""

import numpy as np
from numpy.random import Generator

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.arrays import Floats, Ints, Mask

_ROOT = -1


def polished(arcs: Arcs, costs: Floats, labels: Ints, random: Generator, moves: int) -> Ints:
    """Labels that are no dearer at these costs. Memory counts only through the costs."""
    labels, count = labels.copy(), len(labels)
    for _ in range(moves):
        order, uplinks, inside = _grow_forest(arcs, random.permutation(count), random.random(count))
        _relabel(arcs, costs.copy(), labels, order, uplinks, inside)
    return labels


@kernel
def _grow_forest(arcs: Arcs, roots: Ints, draws: Floats) -> tuple[Ints, Ints, Mask]:
    """Variables whose edges form no cycle, parents first, and each one's arc to its parent."""
    count = len(roots)
    order, frontier = np.empty(count, np.int64), np.empty(count, np.int64)
    uplinks, inside = np.full(count, _ROOT), np.zeros(count, np.bool_)
    touches = np.zeros(count, np.int64)
    taken = thrown = 0
    for root in roots:
        if touches[root] or inside[root]:
            continue
        frontier[0], waiting = root, 1
        while waiting:
            pick = int(draws[thrown] * waiting)
            variable, waiting, thrown = frontier[pick], waiting - 1, thrown + 1
            frontier[pick] = frontier[waiting]
            if touches[variable] > 1:
                continue
            order[taken], inside[variable], taken = variable, True, taken + 1
            for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
                neighbour = arcs.neighbours[arc]
                touches[neighbour] += 1
                if touches[neighbour] == 1 and not inside[neighbour]:
                    uplinks[neighbour], frontier[waiting] = arcs.reverse[arc], neighbour
                    waiting += 1
    return order[:taken], uplinks, inside


@kernel
def _relabel(
    arcs: Arcs, scores: Floats, labels: Ints, order: Ints, uplinks: Ints, inside: Mask
) -> None:
    """Sums the best costs from the leaves to the roots, then picks labels on the way back."""
    starts, tables = arcs.starts, arcs.tables
    for variable in order[::-1]:
        label_scores = scores[starts[variable] : starts[variable + 1]]
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            if not inside[arcs.neighbours[arc]]:
                row = arcs.table_starts[arc] + labels[arcs.neighbours[arc]] * len(label_scores)
                for label in range(len(label_scores)):
                    label_scores[label] += tables[row + label]
        uplink = uplinks[variable]
        if uplink != _ROOT:
            parent, row = arcs.neighbours[uplink], arcs.table_starts[uplink]
            for value in range(starts[parent], starts[parent + 1]):
                best = np.inf
                for label in range(len(label_scores)):
                    best = min(best, tables[row + label] + label_scores[label])
                scores[value] += best
                row += len(label_scores)
    for variable in order:
        label_scores = scores[starts[variable] : starts[variable + 1]]
        uplink = uplinks[variable]
        if uplink != _ROOT:
            row = arcs.table_starts[uplink] + labels[arcs.neighbours[uplink]] * len(label_scores)
            for label in range(len(label_scores)):
                label_scores[label] += tables[row + label]
        for label in range(len(label_scores)):
            if label_scores[label] < label_scores[labels[variable]]:
                labels[variable] = label
