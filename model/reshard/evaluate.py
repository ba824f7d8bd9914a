"""The one judge of a reshard plan."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.hardware.capacity import overflows
from shardplan.model.layouts.equivalence import equivalent
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.pieces import holdings, volumes
from shardplan.model.reshard.costs import StepCost, step_cost
from shardplan.model.reshard.problem import Objective, ReshardProblem
from shardplan.model.reshard.rules import fault
from shardplan.model.reshard.steps import StepKind, Steps, with_inputs
from shardplan.model.result import Evaluation


def evaluate(problem: ReshardProblem, steps: Steps) -> Evaluation:
    """The cost and each device's peak memory. Steps that cannot run have a cost of zero."""
    if reason := next(faults(problem, steps), None):
        return Evaluation(0, (reason,))
    costs = step_costs(problem, steps)
    memory = np.maximum(tile_bytes(problem, problem.source), peak_memory(problem, costs))
    return Evaluation(
        total_cost(problem, costs),
        tuple(overflows(problem, memory)),
        dict(zip(problem.cluster.names, memory.tolist(), strict=True)),
    )


def faults(problem: ReshardProblem, steps: Steps) -> Iterator[str]:
    """Why the steps do not lead from the source to the target, memory aside."""
    for number, (before, step) in enumerate(with_inputs(problem.source, steps), start=1):
        if step.kind is StepKind.SEND and problem.collectives_only:
            yield f"step {number} is a send, but only collectives are allowed"
        elif (last := max(step.layout.mesh.devices)) >= len(problem.cluster):
            yield f"step {number} uses device {last}, which is not in the cluster"
        elif reason := fault(problem.shape, before, step):
            yield f"step {number} ({step.kind}): {reason}"
    end = steps[-1].layout if steps else problem.source
    if not equivalent(problem.shape, end, problem.target):
        yield f"it ends in {end} on the mesh {end.mesh}, which is not the target"


def step_costs(
    problem: ReshardProblem, steps: Steps, start: Layout | None = None
) -> list[StepCost]:
    """The time, traffic and memory of each step, from `start` or else from the source."""
    return [
        step_cost(problem.costs, problem.shape, problem.itemsize, before, step)
        for before, step in with_inputs(start or problem.source, steps)
    ]


def total_cost(problem: ReshardProblem, costs: Iterable[StepCost]) -> float:
    """The objective of a plan with these steps, in seconds or bytes."""
    if problem.objective is Objective.TIME:
        return sum(cost.seconds for cost in costs)
    return sum(int(cost.received.max()) for cost in costs)


def peak_memory(problem: ReshardProblem, costs: Iterable[StepCost]) -> Ints:
    """The most bytes that each device holds in any of these steps."""
    return reduce(np.maximum, (cost.memory for cost in costs), np.zeros_like(problem.capacities))


def tile_bytes(problem: ReshardProblem, layout: Layout) -> Ints:
    """The bytes that each device of the cluster holds under a layout."""
    return problem.itemsize * volumes(holdings(layout, problem.shape, len(problem.cluster)))
