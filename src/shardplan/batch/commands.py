"""The planners that a suite can name. They are imported only when there is something to run."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from shardplan.model.result import Result


class Command(NamedTuple):
    """A planner's Python call by import name, and the kinds of plan that it makes."""

    import_name: str
    kinds: tuple[str, ...]

    def load(self) -> Callable[..., Result[Any, Any]]:
        function: Callable[..., Result[Any, Any]] = pkgutil.resolve_name(self.import_name)
        return function


COMMANDS = {
    "place": Command("shardplan.api.placement:place", ("placement",)),
    "reshard": Command("shardplan.api.reshard:reshard", ("reshard", "reshard-many")),
    "shard": Command("shardplan.api.sharding:shard", ("sharding", "model-sharding")),
}
