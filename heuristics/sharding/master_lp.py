"""The master problem of column generation (Dantzig and Wolfe, 1960) for a memory limit.

A weighted mean of known plans need only fit on average, so the cheapest one is a linear program.
Its dual values say what a byte is worth at each moment. At those prices a planner can ignore the
limit and look for its next plan, which becomes another column.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from shardplan.model.arrays import Floats


class Mixture(NamedTuple):
    """The cheapest weighted mean of plans, in the units that `cheapest_mixture` was given.

    Attributes
    ----------
    cost
        With the penalty for `overflow`, the most by which it exceeds the limit.
    shares, prices
        The weight of each plan, and the cost of a unit of memory at each moment.
    """

    cost: float
    overflow: float
    shares: Floats
    prices: Floats


def cheapest_mixture(costs: Floats, excesses: Floats, penalty: float) -> Mixture | None:
    """Mixes plans whose memory is `excesses[moment, plan]` over the limit. None if HiGHS fails.

    The mixture may overflow at `penalty` per unit, so that there is always one. Costs and excesses
    should be scaled to about 1.
    """
    num_moments = len(excesses)
    solution = linprog(
        np.append(costs, penalty),
        A_ub=np.column_stack((excesses, -np.ones(num_moments))),
        b_ub=np.zeros(num_moments),
        A_eq=[np.append(np.ones(len(costs)), 0)],
        b_eq=[1],
    )
    if not solution.success or solution.x is None or solution.fun is None:
        return None
    prices = np.maximum(-solution.ineqlin.marginals, 0)
    return Mixture(solution.fun, solution.x[-1], solution.x[:-1], prices)
