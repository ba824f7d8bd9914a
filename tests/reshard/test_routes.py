import itertools

import numpy as np
import pytest

from shardplan.formats.cluster import read_cluster
from shardplan.heuristics.reshard.all_pairs import AllPairsPaths
from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import index
from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.reshard.evaluate import evaluate
from shardplan.model.reshard.problem import ReshardProblem
from shardplan.model.reshard.steps import StepKind
from shardplan.planners.reshard.executor import run_steps
from shardplan.planners.reshard.json_format import decode_steps, encode_steps
from shardplan.runtime.simulator import Simulator

CLUSTER, MESH, SHAPE = read_cluster("2x3xh100"), Mesh({"x": 2, "y": 3}), (12, 6)
SPECS = [[None, None], ["x", None], ["y", "x"], [("x", "y"), None], [None, ("y", "x")]]
TARGETS = [Layout(MESH, spec) for spec in SPECS]
SOURCES = [*TARGETS, Layout(MESH, ["x", None], "y"), Layout(MESH, [None, None], ("x", "y"))]


@pytest.fixture(scope="module")
def router():
    return AllPairsPaths(CostModel(CLUSTER), MESH, SHAPE, 4)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(SOURCES, TARGETS)), ids=str)
def test_a_route_agrees_with_the_evaluator_and_runs(router, source, target):
    route = router.route(source, target)
    verdict = evaluate(ReshardProblem(SHAPE, "int32", source, target, CLUSTER), route.steps)
    assert verdict.feasible
    assert (verdict.cost, max(verdict.memory.values())) == (route.seconds, route.peak)
    assert decode_steps(encode_steps(route.steps)) == route.steps

    array = np.arange(72, dtype=np.int32).reshape(SHAPE)

    def program(world, box):
        return run_steps(world, array[index(box)].copy(), SHAPE, source, route.steps)

    simulator = Simulator(CLUSTER)
    tiles = simulator.run(program, list(source.tiles(SHAPE).values()))
    for tile, box in zip(tiles, target.tiles(SHAPE).values(), strict=True):
        np.testing.assert_array_equal(tile, source.summands * array[index(box)])
    assert max(simulator.usage.peak_memory) == route.peak


def test_a_sum_is_scattered_rather_than_replicated_and_sliced(router):
    route = router.route(Layout(MESH, ["x", None], "y"), Layout(MESH, ["x", "y"]))
    assert [step.kind for step in route.steps] == [StepKind.REDUCE_SCATTER]


def test_a_route_cannot_undo_a_sum(router):
    with pytest.raises(InputError, match="no collectives lead"):
        router.route(Layout(MESH), Layout(MESH, partial="x"))
