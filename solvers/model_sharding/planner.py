"""The methods that shard a model."""

from functools import partial

from shardplan.heuristics.model_sharding import styles
from shardplan.model.model_sharding.bounds import lower_bound, obstacle
from shardplan.model.model_sharding.evaluate import evaluate
from shardplan.solvers.core.driver import Planner
from shardplan.solvers.model_sharding.meshes import priced_plan, search_meshes

GOOD_ENOUGH = 0.01
"""The gap at which `auto` stops. It is well below the error of the cost model."""

PLANNER = Planner(
    "model-sharding",
    evaluate,
    heuristics={
        "replicated": styles.replicate,
        "data-parallel": styles.data_parallel,
        "fsdp": styles.fsdp,
        "megatron": styles.megatron,
        "greedy": styles.greedy,
        "memory-prices": priced_plan,
    },
    strategies={
        "auto": partial(search_meshes, method="auto", gap=GOOD_ENOUGH),
        "cpsat": partial(search_meshes, method="cpsat"),
        "mip": partial(search_meshes, method="mip"),
    },
    lower_bound=lower_bound,
    obstacle=obstacle,
    on_request=frozenset({"memory-prices"}),
)
