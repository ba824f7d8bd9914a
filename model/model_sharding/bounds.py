"""What can be proven about sharding a model without looking at how its operators connect."""

import math

from shardplan.model.errors import some_of
from shardplan.model.hardware.device import lacked_by
from shardplan.model.model_sharding.options import Options
from shardplan.model.model_sharding.problem import ModelShardingProblem
from shardplan.model.units import format_bytes


def lower_bound(problem: ModelShardingProblem) -> float:
    """Seconds that no plan on any of the meshes can beat."""
    return min(map(least_seconds, problem.options.values()))


def least_seconds(options: Options) -> float:
    """The time if every operator ran its quickest strategy and nothing was communicated."""
    twins = options.flow.twins
    quickest = {
        twin: min(options.demand(twin, strategy).seconds for strategy in options.strategies(twin))
        for twin in set(twins)
    }
    return math.fsum(quickest[twin] for twin in twins)


def obstacle(problem: ModelShardingProblem) -> str | None:
    """A reason why no plan exists, if a device or the weights alone give one."""
    op_types = {op_type for task in problem.flow.tasks for op_type in task.operator.op_types}
    for device in problem.cluster.devices:
        if missing := sorted(lacked_by(device, op_types)):
            return f"every device runs every operator, but {device.name} lacks {some_of(missing)}"
    stored = min(map(_least_stored, problem.options.values()))
    if problem.capacity is None or stored <= problem.capacity:
        return None
    return (
        f"the weights take at least {format_bytes(stored)} on each device, which is "
        f"{format_bytes(stored - problem.capacity)} above its {format_bytes(problem.capacity)}"
    )


def _least_stored(options: Options) -> int:
    flow = options.flow
    return flow.constant_bytes + sum(
        min(options.size(origin, flow.graph.values[name]) for origin in options.origins(name))
        for name in flow.weights
    )
