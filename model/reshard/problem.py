"""One array, the layout that it has, and the layout that it should get."""

from dataclasses import dataclass
from enum import auto
from functools import cached_property

import ml_dtypes  # noqa: F401  (teaches numpy the names of narrow floats)

from shardplan.model.arrays import Ints
from shardplan.model.communication.collectives import Keyword
from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError
from shardplan.model.hardware.capacity import capacities
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.layouts.boxes import Shape
from shardplan.model.layouts.layout import Layout
from shardplan.model.layouts.tiled_arrays import check_array, item_bytes


class Objective(Keyword):
    """Each is summed over the steps: predicted seconds, or what the busiest device receives."""

    TIME = auto()
    BYTES = auto()


@dataclass(frozen=True)
class ReshardProblem:
    """Devices in the layouts are positions in `cluster`."""

    shape: Shape
    dtype: str
    source: Layout
    target: Layout
    cluster: Cluster
    objective: Objective = Objective.TIME
    collectives_only: bool = False

    def __post_init__(self) -> None:
        check_array(self.shape, self.dtype, (self.source, self.target), self.cluster)
        source, target = self.source, self.target
        kept = source.mesh == target.mesh and set(target.partial) <= set(source.partial)
        if target.summands > 1 and not kept:
            raise InputError(
                "the target can only leave sums pending along the source's own partial axes, "
                "on the same mesh"
            )

    @cached_property
    def itemsize(self) -> int:
        return item_bytes(self.dtype)

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.cluster)

    @cached_property
    def capacities(self) -> Ints:
        return capacities(self.cluster)
