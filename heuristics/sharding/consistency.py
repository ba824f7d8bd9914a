"""Arc consistency, and a greedy dive that keeps it."""

import numpy as np
from numba.extending import register_jitable

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.sharding.ragged import Floats, Ints, Mask


@kernel
def make_consistent(arcs: Arcs, alive: Mask) -> bool:
    """Strikes out values that some edge cannot continue. False if a variable has none left."""
    count = len(arcs.starts) - 1
    trail = np.empty(len(alive), np.int64)
    return _propagate(arcs, alive, np.arange(count), count, np.ones(count, np.bool_), trail) < 0


@kernel
def dive(arcs: Arcs, costs: Floats, outlook: Floats) -> Ints:
    """Gives each variable in turn its cheapest label that leaves the others a way to go on.

    An edge to a neighbour without a label costs what `outlook` says of its arc.
    """
    starts, count = arcs.starts, len(arcs.starts) - 1
    labels = np.zeros(count, np.int64)
    alive = np.ones(len(costs), np.bool_)
    stack, stacked = np.empty(count, np.int64), np.zeros(count, np.bool_)
    trail = np.empty(len(costs), np.int64)
    scores = costs.copy()
    for variable in range(count):
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            neighbour = arcs.neighbours[arc]
            row = arcs.table_starts[arc] + labels[neighbour] * size
            for label in range(size):
                if neighbour < variable:
                    scores[first + label] += arcs.tables[row + label]
                else:
                    scores[first + label] += outlook[arcs.slots[arc] + label]
        for label in range(size):
            if not alive[first + label]:
                scores[first + label] = np.inf
        for _ in range(size):
            best = 0
            for label in range(size):
                if scores[first + label] < scores[first + best]:
                    best = label
            if scores[first + best] == np.inf:
                break
            labels[variable], scores[first + best] = best, np.inf
            for label in range(size):
                alive[first + label] = label == best
            stack[0] = variable
            struck = _propagate(arcs, alive, stack, 1, stacked, trail)
            if struck < 0:
                break
            for step in range(struck):
                alive[trail[step]] = True
    return labels


@register_jitable
def _propagate(
    arcs: Arcs, alive: Mask, stack: Ints, height: int, stacked: Mask, trail: Ints
) -> int:
    """Follows up the stacked variables' losses. Returns -1, or at a dead end the trail's length."""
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
                    alive[value], trail[struck] = False, value
                    struck += 1
            if struck > before and not stacked[neighbour]:
                stack[height], stacked[neighbour] = neighbour, True
                height += 1
    return struck if stuck else -1
