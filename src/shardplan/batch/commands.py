"""The planners that a suite can name. They are imported only when there is something to run."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardplan.model.result import Result


class Command(NamedTuple):
    """A planner's Python call, its kinds of plan, and what reads its own options, by name."""

    import_name: str
    kinds: tuple[str, ...]
    parsers: Mapping[str, str]

    def load(self) -> Callable[..., Result[Any, Any]]:
        function: Callable[..., Result[Any, Any]] = pkgutil.resolve_name(self.import_name)
        return function


COMMANDS = {
    "place": Command(
        "shardplan.planners.placement.call:place",
        ("placement",),
        {"objective": "shardplan.planners.placement.inputs:parse_objective"},
    ),
    "reshard": Command(
        "shardplan.planners.reshard.kind:reshard",
        ("reshard", "reshard-many"),
        {
            "objective": "shardplan.model.reshard.problem:Objective",
            "spare": "shardplan.formats.quantities:parse_bytes",
        },
    ),
    "shard": Command(
        "shardplan.planners.sharding.kind:shard",
        ("sharding", "model-sharding"),
        {"mesh": "shardplan.planners.model_sharding.kind:mesh_sizes"},
    ),
}
