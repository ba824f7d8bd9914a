"""The memory and timeline of a reshard of many arrays."""

import numpy as np

from shardplan.model.weight_sync.evaluate import SyncPlan, maxima_costs, round_costs
from shardplan.model.weight_sync.problem import SyncProblem
from shardplan.planners.views import MemoryView, TimelineView, Views


def memory(problem: SyncProblem, schedule: SyncPlan) -> MemoryView:
    costs = maxima_costs(problem) + round_costs(problem, schedule)
    by_device = np.transpose([cost.memory for cost in costs])
    return MemoryView.of("round", problem.cluster, by_device).merged()


def timeline(problem: SyncProblem, schedule: SyncPlan) -> TimelineView:
    costs = {f"maxima {n}": cost for n, cost in enumerate(maxima_costs(problem))}
    costs |= {f"round {n}": cost for n, cost in enumerate(round_costs(problem, schedule))}
    return TimelineView.in_turn({name: c.seconds for name, c in costs.items() if c.messages})


VIEWS = Views(memory, timeline=timeline)
