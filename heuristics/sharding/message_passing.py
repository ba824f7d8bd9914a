"""Sequential reweighted message passing (Kolmogorov, 2015), with momentum.

A message moves cost between an edge and one of its variables, and leaves each plan's total as it
was. So whatever the messages are, the least entries of all variables and edges sum to a bound.
"""

import numpy as np

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.consistency import dive
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.sharding.ragged import Floats, Ints

_MOMENTUM = 0.97
"""Plain sweeps creep in one direction for thousands of rounds, so each is extrapolated."""


class Messages:
    """The messages of an arc-consistent network. They stay a good start when its costs change."""

    def __init__(self, arcs: Arcs) -> None:
        self._arcs = arcs
        self._messages = np.zeros(arcs.slots[-1])
        self._previous = self._messages.copy()
        self._age = 0

    def improve(self, costs: Floats, rounds: int) -> tuple[float, Floats]:
        """Returns a bound on the cost of all labellings, and on that of those with each value."""
        arcs, messages, regrets = self._arcs, self._messages, np.empty_like(costs)
        bound = -np.inf
        for _ in range(rounds):
            drift, self._previous = messages - self._previous, messages.copy()
            messages += min(_MOMENTUM, self._age / (self._age + 3)) * drift
            halfway = _sweep(arcs, costs, messages, regrets, 1)
            last, bound = bound, _sweep(arcs, costs, messages, regrets, -1)
            self._age = self._age + 1 if bound >= last else self._age // 2
        terms = np.diff(arcs.firsts).max() + 4
        rounding = terms * np.finfo(float).eps * (np.abs(messages).sum() + costs.sum())
        return bound - rounding, halfway + regrets - rounding

    def labels(self, costs: Floats) -> Ints:
        """A labelling that follows the messages."""
        return dive(self._arcs, costs, self._messages)


@kernel
def _sweep(arcs: Arcs, costs: Floats, messages: Floats, regrets: Floats, step: int) -> float:
    """Visits the variables forwards (`step` 1) or backwards (-1), and returns a lower bound.

    Each variable collects from the edges behind it, and shares what its values cost above the
    cheapest, their `regrets`, among the edges ahead.
    """
    starts, slots, tables, count = arcs.starts, arcs.slots, arcs.tables, len(arcs.starts) - 1
    bound = 0.0
    for turn in range(count):
        variable = turn if step > 0 else count - 1 - turn
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        belief = regrets[first : first + size]
        for label in range(size):
            belief[label] = costs[first + label]
        behind = ahead = 0
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            message = messages[slots[arc] : slots[arc + 1]]
            if (arcs.neighbours[arc] - variable) * step < 0:
                behind += 1
                twin = arcs.twins[arc]
                reply = messages[slots[twin] : slots[twin + 1]]
                table = tables[arcs.table_starts[twin] : arcs.table_starts[twin + 1]]
                height = len(reply)
                for label in range(size):
                    best = np.inf
                    row = np.uint64(label * height)  # Unsigned indices need no check for wrapping.
                    for other in range(np.uint64(height)):
                        best = min(best, table[row + other] - reply[other])
                    message[label] = best
            else:
                ahead += 1
            for label in range(size):
                belief[label] += message[label]
        lowest = np.inf
        for label in range(size):
            lowest = min(lowest, belief[label])
        bound += lowest
        for label in range(size):
            belief[label] -= lowest
        share = 1 / max(ahead, behind, 1)
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            if (arcs.neighbours[arc] - variable) * step > 0:
                message = messages[slots[arc] : slots[arc + 1]]
                for label in range(size):
                    message[label] -= share * belief[label]
    return bound
