"""Sequential reweighted message passing (SRMP; Kolmogorov, 2015), with momentum.

A plan gives each variable one label, and pays a cost for each variable and for each edge. The sum
of every variable's and every edge's cheapest entry is a lower bound, but a weak one, since an edge
and its variables need not agree on the labels.

A *message* is a figure for each label at one end of an edge. It is added to that variable's costs
and taken from the edge's table, so every plan costs what it did and the sum is still a bound,
whatever the messages are. The method raises that sum. It visits the variables forwards and then
backwards; each one draws what it can from the edges to those already visited, keeps its least cost
for the bound, and hands the rest on to the edges ahead. The highest bound that messages can give
is that of the problem's linear relaxation.
"""

import numpy as np

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.consistency import dive
from shardplan.heuristics.sharding.kernel import kernel
from shardplan.model.arrays import Floats, Ints

_MOMENTUM = 0.97
"""Plain passes creep in one direction for thousands of rounds, so each is extrapolated."""


class Messages:
    """The messages of an arc-consistent network. They stay a good start when its costs change."""

    def __init__(self, arcs: Arcs) -> None:
        self._arcs = arcs
        self._messages = np.zeros(arcs.slots[-1])
        self._previous = self._messages.copy()
        self._rounds_rising = 0

    def improve(self, costs: Floats, rounds: int) -> tuple[float, Floats]:
        """Runs `rounds` of a forward and a backward pass at these costs, one for each value.

        Returns a lower bound on all plans, and for each value one on the plans that use it.
        """
        arcs, messages = self._arcs, self._messages
        regrets = np.empty_like(costs)
        bound = -np.inf
        for _ in range(rounds):
            # Nesterov's schedule: momentum builds while the bound rises, and drops when it falls.
            momentum = min(_MOMENTUM, self._rounds_rising / (self._rounds_rising + 3))
            drift = messages - self._previous
            self._previous = messages.copy()
            messages += momentum * drift
            previous_bound = bound
            forward_bound = _pass(arcs, costs, messages, regrets, 1)
            bound = _pass(arcs, costs, messages, regrets, -1)
            has_risen = bound >= previous_bound
            self._rounds_rising = self._rounds_rising + 1 if has_risen else self._rounds_rising // 2
        # The bounds are proofs, so they give up the most that floating point may have added.
        terms = np.diff(arcs.firsts).max() + 4
        rounding = terms * np.finfo(float).eps * (np.abs(messages).sum() + costs.sum())
        return bound - rounding, forward_bound + regrets - rounding

    def labels(self, costs: Floats) -> Ints:
        """A label for each variable, chosen greedily at the costs that the messages leave."""
        return dive(self._arcs, costs, self._messages)


@kernel
def _pass(arcs: Arcs, costs: Floats, messages: Floats, regrets: Floats, direction: int) -> float:
    """Visits the variables forwards (`direction` 1) or backwards (-1), and returns a lower bound.

    Each variable collects from the edges behind it, and shares what its values cost above the
    cheapest, their `regrets`, among the edges ahead.
    """
    starts, slots, tables = arcs.starts, arcs.slots, arcs.tables
    count = len(starts) - 1
    bound = 0.0
    for turn in range(count):
        variable = turn if direction > 0 else count - 1 - turn
        first, size = starts[variable], starts[variable + 1] - starts[variable]
        belief = regrets[first : first + size]
        for label in range(size):
            belief[label] = costs[first + label]
        # Collect: each edge behind gives up, for each label, the least that it can cost.
        behind = ahead = 0
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            message = messages[slots[arc] : slots[arc + 1]]
            if (arcs.neighbours[arc] - variable) * direction < 0:
                behind += 1
                back = arcs.reverse[arc]
                reply = messages[slots[back] : slots[back + 1]]
                table = tables[arcs.table_starts[back] : arcs.table_starts[back + 1]]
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
        # Every plan pays at least the cheapest label, so that much goes to the bound.
        lowest = np.inf
        for label in range(size):
            lowest = min(lowest, belief[label])
        bound += lowest
        for label in range(size):
            belief[label] -= lowest
        # Distribute: the edges ahead get equal shares of what is left.
        share = 1 / max(ahead, behind, 1)
        for arc in range(arcs.firsts[variable], arcs.firsts[variable + 1]):
            if (arcs.neighbours[arc] - variable) * direction > 0:
                message = messages[slots[arc] : slots[arc + 1]]
                for label in range(size):
                    message[label] -= share * belief[label]
    return bound
