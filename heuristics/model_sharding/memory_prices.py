"""Lagrangian relaxation of the memory limit (Fisher, 1981), for a repeated problem.

Whatever the prices, the cheapest plan with memory paid for, less the price of all the memory there
is, bounds the cost of every plan that fits. Moments at which like nodes are live share one price,
which keeps the layers alike. That narrows the choice of prices, never the choice of plans.
"""

import math
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from shardplan.heuristics.model_sharding.elimination import FREE, Folding, removal_order
from shardplan.heuristics.model_sharding.repeated import RepeatedProblem
from shardplan.heuristics.sharding.master_lp import cheapest_mixture
from shardplan.model.arrays import Floats, Ints

_DEAREST = 1e6
"""The highest price of all the memory, in units of the cheapest plan's cost."""
_CONVERGED = 1e-4
_CHANGES = (0.001, 0.01, 0.1, *[0.25] * 8, *[1.0] * 8, 15.0, 15.0)
"""The successive shares by which prices rise until a plan fits, or fall until it does not."""
_JOINT = 300
"""The nodes, about a layer's worth, in which one plan may turn into another."""


class PriceSearch:
    """Looks for the prices that give the highest bound, and keeps the best plan that it meets.

    Attributes
    ----------
    best, cost
        The cheapest choice so far that fits, and its cost.
    overflow
        If positive, the bytes by which every plan is proven to exceed the limit.
    """

    def __init__(self, problem: RepeatedProblem) -> None:
        self.problem = problem
        self.bound, self.overflow = 0.0, 0.0
        self.best: Ints | None = None
        self.cost = math.inf
        self._moments, self._classes = _like_moments_and_nodes(problem)
        self._repeats = np.bincount(self._moments)
        self._order = list(removal_order(problem))
        all_free = np.full_like(self._classes, FREE)
        self._folding = Folding(problem, self._order, self._classes, all_free)
        self._best_prices = np.zeros(len(self._repeats))
        self._costs: list[float] = []
        self._loads: list[Floats] = []

    def raise_bound(self, stop: Callable[[], bool]) -> None:
        """Column generation: a linear program mixes the plans so far, and its duals are prices."""
        prices, mixed_cost = np.zeros(len(self._repeats)), math.inf
        while self._try_prices(prices) and not self.overflow and not stop():
            prices, mixed_cost = self._mix_plans()
            if self.bound >= mixed_cost * (1 - _CONVERGED):
                return

    def fill_memory(self, stop: Callable[[], bool]) -> None:
        """Finds a plan that nearly fills the memory.

        Like layers all flip between a lean and a fast plan at the same price. So the first nodes
        follow the lean plan and the last ones the fast plan, and bisection finds where to change.
        """
        lean, fast = self._lean_plan(stop), self._fast_plan(stop)
        if lean is None or fast is None:
            return
        too_few, enough = -_JOINT, len(lean)
        while enough - too_few > _JOINT // 8 and not stop():
            middle = (too_few + enough) // 2
            if self._keep(self._joined(lean, fast, range(middle, middle + _JOINT))):
                enough = middle
            else:
                too_few = middle

    def _lean_plan(self, stop: Callable[[], bool]) -> Ints | None:
        """Raises the best prices, at the moments that overflow, until the plan fits."""
        prices, limit = self._best_prices.copy(), self.problem.limit or 1
        for change in takewhile(lambda _: not stop(), _CHANGES):
            if self._keep(plan := self._folding.solve(self._node_prices(prices))[1]):
                return plan
            excess = np.bincount(self._moments, np.maximum(0, self.problem.profile(plan) - limit))
            total = max(prices.sum(), 0.01 * self.bound / limit)
            prices += change * total * excess / max(1, excess.sum())
        return None

    def _fast_plan(self, stop: Callable[[], bool]) -> Ints | None:
        """Lowers the best prices until the plan no longer fits."""
        prices = self._node_prices(self._best_prices)
        for change in takewhile(lambda _: self._best_prices.any() and not stop(), _CHANGES):
            prices /= 1 + change
            if not self._keep(plan := self._folding.solve(prices)[1]):
                return plan
        return None

    def _joined(self, first: Ints, second: Ints, joint: range) -> Ints:
        """The best choice that follows one plan before the joint, and another after it."""
        nodes, edges = np.arange(len(first)), self.problem.edges
        fixed = np.select([nodes < joint.start, nodes >= joint.stop], [first, second], FREE)
        # What every layer reads has to suit both plans.
        fixed[edges[np.isin(edges, self._folding.cut_nodes).any(axis=1)]] = FREE
        folding = Folding(self.problem, self._order, self._classes, fixed)
        return folding.solve(self._node_prices(self._best_prices))[1]

    def _node_prices(self, prices: Floats) -> Floats:
        """What a byte costs each node over its life, given a price per class of moments."""
        timeline = self.problem.timeline
        elapsed = np.append(0, np.cumsum((prices / self._repeats)[self._moments]))
        # Like nodes pay alike. Taking the least of them keeps the bound valid in any case.
        least = np.full(self._classes.max() + 1, np.inf)
        np.minimum.at(least, self._classes, elapsed[timeline.stop] - elapsed[timeline.first])
        return np.take(least, self._classes)

    def _try_prices(self, prices: Floats) -> bool:
        """Takes the bound that the prices give. Returns whether they led to a new plan."""
        limit = self.problem.limit or 0
        value, choice = self._folding.solve(self._node_prices(prices))
        refund = limit * float(prices.sum()) * (1 + 1e-12)  # Covers the rounding in `value`.
        if (bound := value - refund) > self.bound:
            self.bound, self._best_prices = bound, prices
        # No plan costs more than the ceiling, so a bound well above it is paid for overflow.
        if prices.any() and (excess := bound - 2 * self.problem.ceiling) > 0:
            self.overflow = excess / float(prices.sum())
        self._keep(choice)
        cost = self.problem.cost(choice)
        load = np.bincount(self._moments, self.problem.profile(choice)) / self._repeats
        seen = zip(self._costs, self._loads, strict=True)
        if not limit or cost == math.inf or any(cost == c and (load == o).all() for c, o in seen):
            return False
        self._costs.append(cost)
        self._loads.append(load)
        return True

    def _mix_plans(self) -> tuple[Floats, float]:
        """The prices and cost of the cheapest mixture of plans, which may overflow at a price."""
        unit, limit = self._costs[0] or 1.0, self.problem.limit or 1
        excesses = np.transpose(self._loads) / limit - 1
        mixture = cheapest_mixture(np.array(self._costs) / unit, excesses, _DEAREST)
        if mixture is None:
            return np.zeros(len(excesses)), 0.0
        return mixture.prices * unit / limit, mixture.cost * unit

    def _keep(self, choice: Ints) -> bool:
        """Remembers a plan if it is the best so far. Returns whether it fits."""
        if (fits := self.problem.fits(choice)) and (cost := self.problem.cost(choice)) < self.cost:
            self.best, self.cost = choice, cost
        return fits


def _like_moments_and_nodes(problem: RepeatedProblem) -> tuple[Ints, Ints]:
    """Classes of moments with like nodes live, and of nodes that live through like moments.

    Sums of random marks stand for multisets.
    """
    timeline, rng = problem.timeline, np.random.default_rng(0)
    marks = rng.integers(2**40, size=len(problem.cost_rows))[problem.node_rows]
    moments = np.unique(timeline.profile(marks), return_inverse=True)[1]
    elapsed = np.append(0, np.cumsum(rng.integers(2**40, size=len(moments))[moments]))
    lives = np.column_stack((problem.node_rows, elapsed[timeline.stop] - elapsed[timeline.first]))
    return moments, np.unique(lives, axis=0, return_inverse=True)[1].ravel()
