"""A reshard's memory, timeline and tiles."""

import numpy as np

from shardplan.model.layouts.layout import Layout
from shardplan.model.reshard.evaluate import step_costs, tile_bytes
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import Steps
from shardplan.planners.views import MemoryView, Tiles, TilesView, TimelineView, Views


def memory(problem: ReshardProblem, steps: Steps) -> MemoryView:
    during = (cost.memory for cost in step_costs(problem, steps))
    by_device = np.transpose([tile_bytes(problem, problem.source), *during])
    return MemoryView.of("step (0 is the source)", problem.cluster, by_device).merged()


def timeline(problem: ReshardProblem, steps: Steps) -> TimelineView:
    seconds = (cost.seconds for cost in step_costs(problem, steps))
    return TimelineView.in_turn(dict(zip(_step_names(steps), seconds, strict=True)))


def tiles(problem: ReshardProblem, steps: Steps) -> TilesView:
    def panel(name: str, layout: Layout) -> Tiles:
        return Tiles((name, str(layout), str(layout.mesh)), layout.tiles(problem.shape))

    layouts = (problem.source, *(step.layout for step in steps))
    return TilesView(problem.shape, list(map(panel, ("source", *_step_names(steps)), layouts)))


def _step_names(steps: Steps) -> list[str]:
    return [
        f"{number}. {step.kind}" + (f" in {step.rounds} rounds" if step.rounds > 1 else "")
        for number, step in enumerate(steps, start=1)
    ]


VIEWS = Views(memory, timeline=timeline, tiles=tiles)
