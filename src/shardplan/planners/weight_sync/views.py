"""The memory and timeline of a reshard of many arrays."""

import numpy as np

from shardplan.model.weight_sync.evaluate import SyncPlan, round_costs
from shardplan.model.weight_sync.problem import SyncProblem
from shardplan.planners.views import MemoryView, TimelineView, Views


def memory(problem: SyncProblem, schedule: SyncPlan) -> MemoryView:
    by_device = np.transpose([cost.memory for cost in round_costs(problem, schedule)])
    return MemoryView.of("round", problem.cluster, by_device).merged()


def timeline(problem: SyncProblem, schedule: SyncPlan) -> TimelineView:
    costs = enumerate(round_costs(problem, schedule))
    return TimelineView.in_turn({f"round {n}": cost.seconds for n, cost in costs if cost.messages})


VIEWS = Views(memory, timeline=timeline)
