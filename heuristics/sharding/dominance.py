"""Dead-end elimination (Goldstein, 1994).

A value can be struck out if another value of the same variable is at least as good whatever the
neighbours choose: its saving covers the most that it can add on every edge.
"""

import numpy as np
from numba.extending import register_jitable

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.budget import Budget
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.arrays import Floats, Ints, Mask
from shardplan.model.sharding.ragged import offsets


def strike_dominated(arcs: Arcs, budget: Budget, alive: Mask) -> None:
    """Keeps a best plan: no replacement costs more, or uses more where memory can run out."""
    network, timeline = budget.network, budget.timeline
    contested = offsets(budget.contested.astype(np.int64))
    matters = contested[timeline.stop] > contested[timeline.first]
    entries = np.flatnonzero(np.repeat(matters, network.members.lengths))
    values = network.member_values[entries]
    usages = budget.extras[entries[np.argsort(values, kind="stable")]]
    _strike(arcs, network.costs, offsets(np.bincount(values, minlength=len(alive))), usages, alive)


@kernel
def _strike(arcs: Arcs, costs: Floats, rows: Ints, usages: Ints, alive: Mask) -> None:
    """Each value has a ragged row in `usages`, with an entry per node of its variable."""
    for variable in range(len(arcs.starts) - 1):
        first, stop = arcs.starts[variable], arcs.starts[variable + 1]
        for value in range(stop - 1, first - 1, -1):
            for rival in range(first, stop):
                if rival == value or not (alive[value] and alive[rival]):
                    continue
                saving = costs[value] - costs[rival]
                for node in range(rows[value + 1] - rows[value]):
                    if usages[rows[rival] + node] > usages[rows[value] + node]:
                        saving = -np.inf
                        break
                arc = arcs.firsts[variable]
                while saving >= 0 and arc < arcs.firsts[variable + 1]:
                    saving -= _worst_rise(arcs, alive, arc, value - first, rival - first)
                    arc += 1
                alive[value] = saving < 0


@register_jitable
def _worst_rise(arcs: Arcs, alive: Mask, arc: int, old: int, new: int) -> float:
    """The most that a change of label can add to an arc's cost."""
    first, stop = arcs.starts[arcs.neighbours[arc]], arcs.starts[arcs.neighbours[arc] + 1]
    table, size, worst = arcs.table_starts[arcs.reverse[arc]], stop - first, 0.0
    for label in range(size):
        before = arcs.tables[table + old * size + label]
        if alive[first + label] and before < np.inf:
            worst = max(worst, arcs.tables[table + new * size + label] - before)
    return worst
