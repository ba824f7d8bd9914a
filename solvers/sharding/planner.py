"""The methods that choose sharding strategies."""

from functools import partial

from shardplan.heuristics.sharding.baselines import cheapest, least_memory
from shardplan.model.sharding.bounds import lower_bound, obstacle
from shardplan.model.sharding.evaluate import evaluate
from shardplan.solvers.driver import Planner
from shardplan.solvers.exact import solve_exactly
from shardplan.solvers.sharding.formulation import ShardingFormulation, ShardingSearch


def _whole_model(search: ShardingSearch, method: str) -> None:
    solve_exactly(search, ShardingFormulation, method)


PLANNER = Planner(
    "sharding",
    evaluate,
    heuristics={"cheapest": cheapest, "least-memory": least_memory},
    strategies={
        "auto": partial(_whole_model, method="cpsat"),
        "cpsat": partial(_whole_model, method="cpsat"),
        "mip": partial(_whole_model, method="mip"),
    },
    lower_bound=lower_bound,
    obstacle=obstacle,
)
