"""The search against plain Dijkstra over every layout, with the evaluator judging each step."""

import itertools
import math
import random

import networkx as nx
import pytest

from shardplan.api.reshard_call import reshard
from shardplan.formats.cluster import read_cluster
from shardplan.heuristics.reshard.make_steps import collective, permute
from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.reshard.evaluate import peak_memory, step_costs, total_cost
from shardplan.model.reshard.problem import Objective, ReshardProblem
from shardplan.model.reshard.rules import fault
from shardplan.model.reshard.steps import StepKind, as_groups
from shardplan.model.result import Status
from tests.reshard.cases import random_layout, seeds

SHAPE = (3 * 2**18, 3 * 2**18)  # 2.5 TB, where a solver's coefficients are at risk.


def all_layouts(mesh, summed):
    for roles in itertools.product([0, 1, "copy", "sum"], repeat=len(mesh.names)):
        first, second, pending = (
            [axis for axis, role in zip(mesh.names, roles, strict=True) if role == wanted]
            for wanted in (0, 1, "sum")
        )
        if set(pending) <= set(summed):
            specs = itertools.product(itertools.permutations(first), itertools.permutations(second))
            yield from (Layout(mesh, spec, pending) for spec in specs)


def candidate_steps(problem, before, after):
    """A collective can only run along the axes that leave their dim or stop being pending."""
    mesh = before.mesh
    kept = {a for old, new in zip(before.spec, after.spec, strict=True) for a in old if a in new}
    axes = [a for a in before.split + before.partial if a not in kept and a not in after.partial]
    kinds = [kind for kind in StepKind if kind.in_groups] if axes else [StepKind.SLICE]
    groups = as_groups(mesh.groups([axis for axis in mesh.names if axis in axes]))
    yield from (collective(problem, kind, before, after, groups) for kind in kinds)
    may_permute = problem.objective is Objective.BYTES and not before.partial + after.partial
    if may_permute and before.counts == after.counts:
        yield permute(problem, before, after)


def cheapest(problem):
    graph = nx.MultiDiGraph()
    graph.add_nodes_from(all_layouts(problem.source.mesh, problem.source.partial))
    for before, after in itertools.permutations(list(graph), 2):
        for step in candidate_steps(problem, before, after):
            if not fault(problem.shape, before, step):
                costs = step_costs(problem, (step,), before)
                if (peak_memory(problem, costs) <= problem.capacities).all():
                    graph.add_edge(before, after, weight=total_cost(problem, costs))
    return nx.single_source_dijkstra_path_length(graph, problem.source).get(problem.target)


@pytest.mark.parametrize("seed", seeds(11))
def test_no_sequence_of_collectives_beats_the_optimum(seed):
    rng = random.Random(seed)
    mesh = Mesh({"x": 2, "y": 2, "z": 2} if seed % 6 == 5 else {"x": 2, "y": rng.choice([2, 3])})
    source, target = random_layout(rng, mesh, 2, partial=0.2), random_layout(rng, mesh, 2)
    tile = 4 * max(math.prod(layout.tile_shape(SHAPE)) for layout in (source, target))
    cluster = read_cluster("2x4xh100").with_memory(int(tile * rng.choice([1.5, 2, 4])))
    objective = rng.choice(list(Objective))
    problem = ReshardProblem(SHAPE, "float32", source, target, cluster, objective, True)
    best = cheapest(problem)
    for method in ("auto", "cpsat", "mip"):
        result = reshard(problem, method=method, warm_start=False, workers=1)
        assert not result.notes
        if best is not None:
            assert result.status is Status.OPTIMAL
            assert result.objective <= best * (1 + 1e-6)
        if objective is Objective.BYTES and mesh.shape["y"] == 2:
            assert result.objective == best  # Elsewhere the planner has more layouts or permutes.
