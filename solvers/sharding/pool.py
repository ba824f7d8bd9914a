"""What the methods of `auto` know about one network, and share."""

import threading
from typing import NamedTuple

import numpy as np

from shardplan.heuristics.sharding.arcs import Arcs
from shardplan.heuristics.sharding.budget import Budget
from shardplan.heuristics.sharding.cost_network import CostNetwork
from shardplan.model.arrays import Floats, Ints
from shardplan.solvers.sharding.formulation import ShardingSearch

_CANDIDATES = 200
_OVERFLOWS = 40


class Candidate(NamedTuple):
    """A labelling that makes no forbidden choice, and how far each moment is above the limit."""

    labels: Ints
    cost: float
    excess: Ints

    @property
    def overflow(self) -> int:
        return int(self.excess.max(initial=0))


class Pool:
    """Threads replace its attributes and never change them in place, so reading needs no lock.

    Attributes
    ----------
    candidates
        The latest labellings, whether they fit or not.
    best
        The cheapest candidate that keeps every rule.
    prices
        What a unit of memory is worth at each moment.
    floors
        For each value, a proven bound on the plans that use it.
    regrets
        For each value, how much worse than its variable's best it looks at the latest prices.
    """

    def __init__(self, search: ShardingSearch, network: CostNetwork) -> None:
        self.search, self.network = search, network
        self.arcs, self.budget = Arcs.of(network), Budget(network)
        self.candidates: list[Candidate] = []
        self.best: Candidate | None = None
        self.prices: Floats = np.zeros(len(self.budget.room))
        self.floors: Floats = np.zeros(len(network.costs))
        self.regrets: Floats = network.costs
        self._overflows: list[int] = []
        self._lock = threading.Lock()
        self.adopt_plan()

    def costs_at(self, prices: Floats) -> Floats:
        """Each value's cost with its memory paid for."""
        return self.network.costs + self.budget.charges(prices)

    def ranked(self, prices: Floats) -> list[Candidate]:
        """The candidates, cheapest first when excess memory is paid for and the rest refunded."""
        paid = np.flatnonzero(prices)
        return sorted(self.candidates, key=lambda c: c.cost + (prices[paid] * c.excess[paid]).sum())

    def tight_moments(self) -> list[int]:
        """Where a model should limit memory: where it has a price, or has lately overflowed."""
        prices = self.prices
        return np.flatnonzero(prices > prices.max(initial=0) / 100).tolist() + self._overflows

    def watch(self, moments: list[int]) -> None:
        self._overflows = (self._overflows + moments)[-_OVERFLOWS:]

    def add(self, labels: Ints, method: str) -> Candidate:
        """Keeps a labelling, and offers it to the search if it is the best so far."""
        new = Candidate(labels, self.network.cost(labels), self.budget.excess(labels))
        with self._lock:
            reverse = (old for old in self.candidates if old.cost == new.cost)
            if new.cost == np.inf or any(np.array_equal(old.excess, new.excess) for old in reverse):
                return new
            self.candidates = [*self.candidates, new][-_CANDIDATES:]
            promising = not new.overflow and (self.best is None or new.cost < self.best.cost)
            if promising and self.search.offer(self.network.choice(labels), method).feasible:
                self.best = new
        return new

    def adopt_plan(self) -> None:
        """Adds the search's own plan, or the nearest labelling that the network still has."""
        if (plan := self.search.plan) is not None:
            self.add(self.network.labels(plan), "reduction")
