"""Values that another value of the same variable can always replace."""

import numpy as np

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.sharding.budget import Budget
from shardplan.model.sharding.ragged import Floats, Ints, Mask, offsets


def strike_dominated(arcs: Arcs, budget: Budget, alive: Mask) -> None:
    """Keeps at least one best plan, since no replacement costs more or uses more of any node."""
    network, timeline = budget.network, budget.timeline
    contested = offsets(budget.contested.astype(np.int64))
    matters = contested[timeline.stop] > contested[timeline.first]
    entries = np.flatnonzero(np.repeat(matters, network.members.lengths))
    values = network.member_values[entries]
    usages = budget.extras[entries[np.argsort(values, kind="stable")]]
    _strike(arcs, network.costs, offsets(np.bincount(values, minlength=len(alive))), usages, alive)


@kernel
def _strike(arcs: Arcs, costs: Floats, usage_starts: Ints, usages: Ints, alive: Mask) -> None:
    starts = arcs.starts
    for variable in range(len(starts) - 1):
        first, stop = starts[variable], starts[variable + 1]
        for value in range(stop - 1, first - 1, -1):
            for rival in range(first, stop):
                if rival == value or not (alive[value] and alive[rival]):
                    continue
                saving = costs[value] - costs[rival]
                for member in range(usage_starts[value + 1] - usage_starts[value]):
                    if usages[usage_starts[rival] + member] > usages[usage_starts[value] + member]:
                        saving = -np.inf
                        break
                for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
                    # Every row of a table has a zero, so an edge seldom adds to the saving.
                    if saving < 0:
                        break
                    neighbour = arcs.neighbours[arc]
                    size = starts[neighbour + 1] - starts[neighbour]
                    table = arcs.table_starts[arcs.twins[arc]]
                    own, other = table + (value - first) * size, table + (rival - first) * size
                    worst = 0.0
                    for label in range(size):
                        if alive[starts[neighbour] + label] and arcs.tables[own + label] < np.inf:
                            worst = min(
                                worst, arcs.tables[own + label] - arcs.tables[other + label]
                            )
                    saving += worst
                if saving >= 0:
                    alive[value] = False
