"""What people do without a planner. None of these looks at memory or cost."""

from collections.abc import Callable, Iterable

from shardplan.heuristics.reshard.make_steps import collective, transfer
from shardplan.heuristics.reshard.pathways import (
    NoIntermediateShardingError,
    gathered_axes,
    pathways_intermediate,
)
from shardplan.model.layouts.equivalence import equivalent
from shardplan.model.layouts.layout import Axes, Layout, Mesh
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import StepKind, Steps, as_groups
from shardplan.model.result import Limits

AxisPlacement = int | str
"""What one mesh axis does, in DTensor's terms: it splits a dim, or is one of the two below."""

_REPLICATE, _PARTIAL = "replicate", "partial"


class _Trail:
    """A plan under construction, which leaves out steps that change nothing."""

    def __init__(self, problem: ReshardProblem) -> None:
        self.problem = problem
        self.layout = problem.source.with_rank(len(problem.shape))
        self.steps: Steps = ()

    def along(self, axes: Axes, kind: StepKind, after: Layout) -> None:
        if self.layout.mesh.size(axes) > 1:
            groups = as_groups(self.layout.mesh.groups(axes))
            self.steps += (collective(self.problem, kind, self.layout, after, groups),)
        self.layout = after

    def reduce(self) -> None:
        """Finishes the sums that the target does not leave pending."""
        now, target = self.layout, self.problem.target
        kept = target.partial if target.summands > 1 else ()
        axes = tuple(axis for axis in now.partial if axis not in kept)
        self.along(axes, StepKind.ALL_REDUCE, Layout(now.mesh, now.spec, kept, now.nested))

    def gather(self, axes: Axes) -> None:
        now = self.layout
        spec = [[axis for axis in split if axis not in axes] for split in now.spec]
        self.along(axes, StepKind.ALL_GATHER, Layout(now.mesh, spec, now.partial, now.nested))

    def send(self, after: Layout) -> None:
        if not equivalent(self.problem.shape, self.layout, after):
            self.steps += (transfer(self.problem, self.layout, after),)
        self.layout = after


def direct(problem: ReshardProblem, limits: Limits) -> Steps:
    """Every device gets the pieces that it lacks, straight from a device that has them."""
    trail = _Trail(problem)
    trail.reduce()
    trail.send(problem.target)
    return trail.steps


def gather_then_slice(problem: ReshardProblem, limits: Limits) -> Steps:
    """Replicates the whole array, as XLA does when it gives up."""
    trail = _Trail(problem)
    trail.reduce()
    trail.gather(problem.source.split)
    trail.send(problem.target)
    return trail.steps


def pathways(problem: ReshardProblem, limits: Limits) -> Steps | None:
    """Goes to the pathways-utils intermediate, keeps its first replica and sends that."""
    try:
        axes = gathered_axes(problem.source, problem.target)
    except NoIntermediateShardingError as refusal:
        return None if refusal.outcome == "crash" else direct(problem, limits)
    middle = pathways_intermediate(problem.source, problem.target).with_rank(len(problem.shape))
    trail = _Trail(problem)
    trail.reduce()
    steps, before = trail.steps, trail.layout
    trail.gather(axes)
    if not equivalent(problem.shape, trail.layout, middle):
        trail.steps, trail.layout = steps, before  # The rule reshapes without transposing.
        trail.send(middle)
    inner = dict(list(middle.mesh.shape.items())[len(axes) :])
    first = Mesh(inner, middle.mesh.devices[: middle.mesh.size(inner)])
    trail.send(Layout(first, middle.spec, nested=middle.nested))
    trail.send(problem.target)
    return trail.steps


def dtensor(problem: ReshardProblem, limits: Limits) -> Steps | None:
    """DTensor's greedy order, which needs one mesh and each dim's axes in mesh order."""
    source, target, mesh = problem.source, problem.target, problem.source.mesh
    specs = (*source.spec, *target.spec)
    if target.mesh != mesh or any(list(a) != sorted(a, key=mesh.names.index) for a in specs):
        return None
    trail, now, goal = _Trail(problem), _placements(source), _placements(target)

    def change(axis: str, placement: AxisPlacement) -> None:
        if now[axis] != placement:
            kind, now[axis] = _kind(now[axis], placement), placement
            spec = [_axes_with(now, dim, mesh.names) for dim in range(len(problem.shape))]
            after = Layout(mesh, spec, _axes_with(now, _PARTIAL, mesh.names), nested=True)
            trail.along((axis,), kind, after)

    if source.split:
        for place, axis in reversed(list(enumerate(mesh.names))):
            wanted, outer = goal[axis], mesh.names[:place]
            nests = _axes_with(now, wanted, outer) == _axes_with(goal, wanted, outer)
            change(axis, wanted if nests or isinstance(wanted, str) else _REPLICATE)
    for axis in mesh.names:
        change(axis, goal[axis])
    return trail.steps


def _placements(layout: Layout) -> dict[str, AxisPlacement]:
    placements: dict[str, AxisPlacement] = dict.fromkeys(layout.replicated, _REPLICATE)
    placements |= dict.fromkeys(layout.partial, _PARTIAL)
    return placements | {axis: dim for dim, axes in enumerate(layout.spec) for axis in axes}


def _axes_with(
    placements: dict[str, AxisPlacement], wanted: AxisPlacement, among: Iterable[str]
) -> Axes:
    return tuple(axis for axis in among if placements[axis] == wanted)


def _kind(old: AxisPlacement, new: AxisPlacement) -> StepKind:
    if old == _PARTIAL:
        return StepKind.ALL_REDUCE if new == _REPLICATE else StepKind.REDUCE_SCATTER
    if old == _REPLICATE:
        return StepKind.SLICE
    return StepKind.ALL_GATHER if new == _REPLICATE else StepKind.ALL_TO_ALL


BASELINES: dict[str, Callable[[ReshardProblem, Limits], Steps | None]] = {
    "direct": direct,
    "gather-then-slice": gather_then_slice,
    "dtensor": dtensor,
    "pathways": pathways,
}
