"""Gather-then-slice, the way that verl syncs weights, priced for comparison.

One bundle at a time, each source is all-gathered among its devices and broadcast to the other
devices of the targets. Each of those then transforms the whole arrays and keeps its tiles.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.communication.collectives import Collective
from shardplan.model.layouts.pieces import holdings, volumes
from shardplan.model.layouts.tiled_arrays import item_bytes
from shardplan.model.weight_sync.arrays import Tiled
from shardplan.model.weight_sync.problem import SyncProblem


class GatherCost(NamedTuple):
    """Predicted seconds, and by device the bytes received and a lower limit on the peak memory."""

    seconds: float
    received: Ints
    memory: Ints


def gather_cost(problem: SyncProblem) -> GatherCost:
    """The cost of gathering. Its memory counts the tiles and just one whole source at a time."""
    counts: Counter[tuple[Tiled, frozenset[int]]] = Counter()
    for change, count in Counter(entry.change for entry in problem.arrays).items():
        meshes = {target.layout.mesh for target in change.targets}
        users = frozenset(device for mesh in meshes for device in mesh.devices)
        for source in change.sources if users else ():
            counts[source, users] += count
    costs = {key: _one_array(problem, *key) for key in counts}
    nothing = np.zeros(len(problem.cluster), dtype=np.int64)
    largest = np.max([nothing, *(cost.memory for cost in costs.values())], axis=0)
    start, end = problem.resident
    return GatherCost(
        sum(counts[key] * cost.seconds for key, cost in costs.items()),
        sum((counts[key] * cost.received for key, cost in costs.items()), nothing),
        np.maximum(np.minimum(start, end) + largest, np.maximum(start, end)),
    )


def _one_array(problem: SyncProblem, source: Tiled, users: frozenset[int]) -> GatherCost:
    shape, dtype, layout = source
    size, mesh = item_bytes(dtype) * math.prod(shape), layout.mesh
    seconds = 0.0
    if size and mesh.size(layout.split) > 1:
        groups = mesh.groups(layout.split).tolist()
        seconds += problem.costs.price(Collective.ALL_GATHER, groups, size).seconds
    if size and (outside := sorted(users - set(mesh.devices))):
        group = [mesh.devices[0], *outside]
        seconds += problem.costs.price(Collective.BROADCAST, [group], size).seconds
    whole = np.zeros(len(problem.cluster), dtype=np.int64)
    whole[[*mesh.devices, *users]] = size
    received = whole - item_bytes(dtype) * volumes(holdings(layout, shape, len(whole)))
    return GatherCost(seconds, received, np.where(received > 0, whole, 0))
