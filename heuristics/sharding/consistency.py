"""Arc consistency (Mackworth, 1977), and a greedy dive that keeps it.

A value is of no use if some edge forbids it together with every value left at the other end.
Striking it out may make others useless in turn.
"""

import numpy as np
from numba.extending import register_jitable

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.arrays import Floats, Ints, Mask


@kernel
def make_consistent(arcs: Arcs, alive: Mask) -> bool:
    """Strikes out values that some edge cannot continue. False if a variable has none left."""
    count = len(arcs.starts) - 1
    stack, stacked = np.arange(count), np.ones(count, np.bool_)
    return _propagate(arcs, alive, stack, count, stacked, np.empty(len(alive), np.int64))


@kernel
def dive(arcs: Arcs, costs: Floats, outlook: Floats) -> Ints:
    """Gives each variable in turn its cheapest label that leaves the others a way to go on.

    An edge to a neighbour without a label costs what `outlook` says in its arc's slots. The dive
    never goes back, so after a dead end its labels make a forbidden choice.
    """
    starts, count = arcs.starts, len(arcs.starts) - 1
    labels, all_scores = np.zeros(count, np.int64), costs.copy()
    alive, trail = np.ones(len(costs), np.bool_), np.empty(len(costs), np.int64)
    stack, stacked = np.empty(count, np.int64), np.zeros(count, np.bool_)
    for variable in range(count):
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        scores = all_scores[first : first + size]
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            figures, row = outlook, arcs.slots[arc]
            if arcs.neighbours[arc] < variable:
                figures, row = arcs.tables, arcs.table_starts[arc]
                row += labels[arcs.neighbours[arc]] * size
            for label in range(size):
                scores[label] += figures[row + label] if alive[first + label] else np.inf
        for _ in range(size):
            best = 0
            for label in range(size):
                best = label if scores[label] < scores[best] else best
            if scores[best] == np.inf:
                break
            labels[variable], scores[best], stack[0] = best, np.inf, variable
            for label in range(size):
                alive[first + label] = label == best
            if _propagate(arcs, alive, stack, np.int64(1), stacked, trail):
                break
    return labels


@register_jitable
def _propagate(
    arcs: Arcs, alive: Mask, stack: Ints, height: int | np.int64, stacked: Mask, trail: Ints
) -> bool:
    """Follows up the losses of the stacked variables. At a dead end it undoes that, and fails."""
    starts, struck, stuck = arcs.starts, 0, False
    while height:
        height -= 1
        variable = stack[height]
        stacked[variable] = False
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            if stuck or not arcs.forbids[arc]:
                continue
            neighbour, before, stuck = arcs.neighbours[arc], struck, True
            for value in range(starts[neighbour], starts[neighbour + 1]):
                if not alive[value]:
                    continue
                row = arcs.table_starts[arc] + (value - starts[neighbour]) * size
                for label in range(size):
                    if alive[first + label] and arcs.tables[row + label] < np.inf:
                        stuck = False
                        break
                else:
                    alive[value], trail[struck], struck = False, value, struck + 1
            if struck > before and not stacked[neighbour]:
                stack[height], stacked[neighbour], height = neighbour, True, height + 1
    if stuck:
        for value in trail[:struck]:
            alive[value] = True
    return not stuck
