"""A sharded model's graph, memory and timeline, which are the same on every device."""

from shardplan.model.layouts.layout import Layout
from shardplan.model.model_sharding.evaluate import forecast
from shardplan.model.model_sharding.problem import ModelShardingPlan, ModelShardingProblem
from shardplan.planners.views import Flow, GraphView, MemoryView, Span, TimelineView, Views

_EACH = "each device"


def graph(problem: ModelShardingProblem, plan: ModelShardingPlan) -> GraphView:
    """Every device runs every operator, so the lanes say how an operator's output is split."""
    tasks, options = problem.flow.tasks, problem.options[plan.mesh]
    layouts = [
        _in_words(options.layout(strategy.outputs[0], task.output))
        for task, strategy in zip(tasks, plan.strategies, strict=True)
    ]
    lanes = sorted(set(layouts))
    producers = {name: index for index, task in enumerate(tasks) for name in task.operator.outputs}
    flows = [
        Flow(producers[name], sorted({task for task, _ in tensor.readers}), tensor.value.num_bytes)
        for name, tensor in problem.flow.tensors.items()
        if name in producers
    ]
    names = [task.operator.name for task in tasks]
    title = f"Operators by the layout of their output, on the mesh {plan.mesh}"
    return GraphView(title, names, lanes, [lanes.index(layout) for layout in layouts], flows)


def memory(problem: ModelShardingProblem, plan: ModelShardingPlan) -> MemoryView:
    return MemoryView("step", {_EACH: forecast(problem, plan).memory}, {_EACH: problem.capacity})


def timeline(problem: ModelShardingProblem, plan: ModelShardingPlan) -> TimelineView:
    predicted = forecast(problem, plan)
    spans, now = [], 0.0
    for times in zip(predicted.compute, predicted.communication, strict=True):
        for lane, time in enumerate(times):
            spans.append(Span(lane, now, now := now + time))
    return TimelineView(f"Predicted timeline of {_EACH}", ("compute", "collectives"), spans)


def _in_words(layout: Layout) -> str:
    words = [f"dim {dim} on {'*'.join(axes)}" for dim, axes in enumerate(layout.spec) if axes]
    words += [f"partial sum on {'*'.join(layout.partial)}"] * bool(layout.partial)
    return ", ".join(words) or "replicated"


VIEWS = Views(memory, graph, timeline)
