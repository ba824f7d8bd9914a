"""Seeded random graphs to place."""

import math
import random
from typing import TYPE_CHECKING

from shardplan.model.errors import InputError

if TYPE_CHECKING:
    import networkx as nx

MAX_GENERATED_NODES = 1_000_000

_MEAN_SECONDS = 1e-3
_MEAN_WEIGHT_BYTES = 100e6
_CPU_SLOWDOWN = (4, 16)
_MOST_PARENTS = 3


def generate_graph(
    nodes: int, *, ccr: float = 1.0, seed: int = 0, bandwidth: float = 16e9
) -> "nx.DiGraph":
    """A layered graph for `place`, in which each node reads from up to three in the layer above.

    Parameters
    ----------
    ccr
        The ratio of communication to compute: the mean time to send a node's output at
        `bandwidth` bytes per second, over the mean time to run a node on an accelerator.
    """
    if nodes < 1 or not 0 <= ccr * bandwidth < math.inf:
        raise InputError("a graph needs at least one node, and a ccr and bandwidth of 0 or more")
    if nodes > MAX_GENERATED_NODES:
        raise InputError(f"a graph may have {MAX_GENERATED_NODES:,} nodes, not {nodes:,}")
    import networkx as nx  # A batch with nothing left to do need not wait for it.

    rng = random.Random(seed)
    times = _around(_MEAN_SECONDS, nodes, rng)
    weights = _around(_MEAN_WEIGHT_BYTES, nodes, rng)
    sizes = _around(ccr * _MEAN_SECONDS * bandwidth, nodes, rng)
    graph = nx.DiGraph()
    for node, (time, weight) in enumerate(zip(times, weights, strict=True)):
        by_kind = {"*": time, "cpu": time * rng.uniform(*_CPU_SLOWDOWN)}
        graph.add_node(f"n{node}", time=by_kind, memory=round(weight))
    above = range(1)
    while above.stop < nodes:
        layer = range(above.stop, min(nodes, above.stop + rng.randint(1, math.isqrt(nodes))))
        for node in layer:
            for parent in rng.sample(above, rng.randint(1, min(_MOST_PARENTS, len(above)))):
                graph.add_edge(f"n{parent}", f"n{node}", size=round(sizes[parent]))
        above = layer
    return graph


def _around(mean: float, count: int, rng: random.Random) -> list[float]:
    """Uniform draws that span a factor of ten, scaled to have exactly this mean."""
    draws = [rng.uniform(1, 10) for _ in range(count)]
    scale = mean * count / math.fsum(draws)
    return [draw * scale for draw in draws]
