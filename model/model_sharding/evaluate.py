"""The predicted time and memory of a sharded model, from its plan alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardplan.model.communication.collectives import Algorithm, Collective
from shardplan.model.layouts.layout import Layout
from shardplan.model.model_sharding.dataflow import COMPUTE, STEPS_PER_TASK, LiveTensor, step
from shardplan.model.model_sharding.options import Options
from shardplan.model.model_sharding.problem import Forecast, ModelShardingPlan, ModelShardingProblem
from shardplan.model.model_sharding.tiling import PARTIAL, serves
from shardplan.model.operators.graph import Value
from shardplan.model.reshard.steps import Step, block_shape, traffic, with_inputs
from shardplan.model.result import Evaluation
from shardplan.model.units import format_bytes


class Move(NamedTuple):
    """One reshard step on a tensor, and the layout that it starts from."""

    value: Value
    before: Layout
    step: Step
    is_fused: bool


def evaluate(problem: ModelShardingProblem, plan: ModelShardingPlan) -> Evaluation:
    """The plan's predicted seconds, each device's peak bytes, and the rules that it breaks."""
    if fault := next(_faults(problem, plan), None):
        return Evaluation(math.inf, (fault,))
    if problem.priced and problem.priced.plan == plan:
        seconds, peak = problem.priced.seconds, problem.priced.peak
    else:
        predicted = forecast(problem, plan)
        seconds, peak = predicted.seconds, int(predicted.memory.max())
    violations = []
    if problem.capacity is not None and peak > problem.capacity:
        excess, capacity = format_bytes(peak - problem.capacity), format_bytes(problem.capacity)
        violations.append(f"each device needs {format_bytes(peak)}, {excess} above {capacity}")
    memory = dict.fromkeys(problem.cluster.names, peak)
    return Evaluation(seconds, tuple(violations), memory)


def forecast(problem: ModelShardingProblem, plan: ModelShardingPlan) -> Forecast:
    """What the plan asks of each device: as its file recorded it, or else by the cost model."""
    if problem.priced and problem.priced.forecast and problem.priced.plan == plan:
        return problem.priced.forecast
    flow, options = problem.flow, problem.options[plan.mesh]
    compute, communication = [], [0.0] * len(flow.tasks)
    changes = [0] * (flow.num_steps + 1)

    def occupy(size: int, start: int, stop: int) -> None:
        changes[start] += size
        changes[stop] -= size

    for index, strategy in enumerate(plan.strategies):
        seconds, size = options.demand(index, strategy)
        compute.append(seconds)
        occupy(size, step(index, COMPUTE), step(index, COMPUTE) + 1)
    for index, fusion in plan.fusions.items():
        communication[index] += options.fusion_price(index, plan.strategies[index], fusion).seconds
    for name, tensor in flow.tensors.items():
        source, conversion = plan.source(tensor, options), plan.conversions.get(name)
        if conversion:
            seconds, peak = options.price(tensor.value, source, conversion.steps)
            communication[tensor.converted // STEPS_PER_TASK] += seconds
            held = options.size(conversion.target, tensor.value)
        else:
            peak = held = 0 if tensor.value.storage else options.size(source, tensor.value)
        if tensor.converted >= 0:
            occupy(peak, tensor.converted, tensor.converted + 1)
        occupy(held, tensor.converted + 1, tensor.freed)
    tiles = (options.size(plan.origins[name], flow.graph.values[name]) for name in flow.weights)
    stored = flow.constant_bytes + sum(tiles)
    return Forecast(compute, communication, stored, stored + np.cumsum(changes[:-1]))


def moves(problem: ModelShardingProblem, plan: ModelShardingPlan) -> Iterator[Move]:
    """Every step of the plan's conversions, and then its fused all-reduces."""
    flow, options = problem.flow, problem.options[plan.mesh]
    for name, conversion in plan.conversions.items():
        value, source = flow.tensors[name].value, plan.source(flow.tensors[name], options)
        for before, reshard_step in with_inputs(options.layout(source, value), conversion.steps):
            yield Move(value.timed, before, reshard_step, is_fused=False)
    for index, fusion in plan.fusions.items():
        value, strategy = flow.tasks[index].output, plan.strategies[index]
        partial = strategy.inputs[strategy.fused_input or 0]
        yield Move(value.timed, options.layout(partial, value), fusion, is_fused=True)


def bytes_sent(problem: ModelShardingProblem, plan: ModelShardingPlan) -> int:
    """The bytes that all devices together send under the plan's algorithms."""
    costs, total = problem.options[plan.mesh].costs, 0
    for value, before, taken, _ in moves(problem, plan):
        if taken.kind.in_groups:
            block = math.prod(block_shape(value.shape, before, taken.layout))
            elements = traffic(taken.kind, block, len(taken.groups[0])).buffer
            kind, algorithm = Collective(taken.kind), Algorithm(taken.algorithm or "")
            total += costs.traffic(kind, taken.groups, elements, value.bits // 8, algorithm).total()
    return total


def _faults(problem: ModelShardingProblem, plan: ModelShardingPlan) -> Iterator[str]:
    """Why the plan does not compute the model. Each check relies on those before it."""
    flow = problem.flow
    if plan.mesh not in problem.meshes:
        yield f"its mesh {plan.mesh} is not one of the problem's"
    options = problem.options[plan.mesh]
    if len(plan.strategies) != len(flow.tasks):
        yield f"it has {len(plan.strategies)} strategies for {len(flow.tasks)} operators"
    for index, (task, strategy) in enumerate(zip(flow.tasks, plan.strategies, strict=True)):
        if strategy not in options.strategies(index):
            yield f"the rule for {task.operator.name!r} has no such strategy"
        if fault := options.fusion_fault(index, strategy, plan.fusions.get(index)):
            yield f"{task.operator.name!r} {fault}"
    for name in (*flow.weights, *(tensor.value.name for tensor in flow.inputs)):
        if plan.origins.get(name) not in options.origins(name):
            yield f"{name!r} has no layout, or one that does not divide it"
    for name, tensor in flow.tensors.items():
        if fault := _tensor_fault(options, plan, tensor):
            yield f"{name!r} {fault}"


def _tensor_fault(options: Options, plan: ModelShardingPlan, tensor: LiveTensor) -> str | None:
    value, held = tensor.value, plan.held(tensor, options)
    if conversion := plan.conversions.get(value.name):
        if tensor.converted < 0:
            return "is an input, which arrives in the layout that it needs"
        if value.name in options.flow.presents and not serves(held, plan.source(tensor, options)):
            return "is a cache, which each device must keep as it wrote it"
        if fault := options.fault(value, plan.source(tensor, options), held, conversion.steps):
            return f"cannot be converted: {fault}"
    for task, position in tensor.readers:
        if not serves(held, plan.strategies[task].inputs[position]):
            reader = options.flow.tasks[task].operator.name
            return f"is not held in a layout that {reader!r} can read"
    return "is left as a partial sum" if PARTIAL in held and not tensor.readers else None
