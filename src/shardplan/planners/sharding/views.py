"""A sharding's memory. Its problem has neither devices nor times to draw."""

from shardplan.model.sharding.evaluate import memory_profile
from shardplan.model.sharding.problem import Choice, ShardingProblem
from shardplan.planners.views import MemoryView, Views


def memory(problem: ShardingProblem, choice: Choice) -> MemoryView:
    name = "each device"
    return MemoryView("moment", {name: memory_profile(problem, choice)}, {name: problem.limit})


VIEWS = Views(memory)
