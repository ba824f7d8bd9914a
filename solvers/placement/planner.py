"""The methods that place a graph."""

from functools import partial

from shardplan.heuristics.placement.greedy import greedy
from shardplan.heuristics.placement.ort_greedy import ort_greedy
from shardplan.model.placement.bounds import lower_bound, obstacle
from shardplan.model.placement.evaluate import evaluate
from shardplan.model.result import Status
from shardplan.solvers.driver import Planner
from shardplan.solvers.exact import solve_exactly
from shardplan.solvers.placement.formulation import PlacementFormulation, PlacementSearch
from shardplan.solvers.placement.shortfall import explain_infeasibility


def _whole_model(search: PlacementSearch, method: str) -> None:
    solve_exactly(search, PlacementFormulation, method)
    if search.status is Status.INFEASIBLE:
        explain_infeasibility(search)


PLANNER = Planner(
    "placement",
    evaluate,
    heuristics={"ort-greedy": ort_greedy, "greedy": greedy},
    strategies={
        "auto": partial(_whole_model, method="cpsat"),
        "cpsat": partial(_whole_model, method="cpsat"),
        "mip": partial(_whole_model, method="mip"),
    },
    lower_bound=lower_bound,
    obstacle=obstacle,
)
