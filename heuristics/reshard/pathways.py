"""The rule by which pathways-utils picks one intermediate sharding, from shard counts alone."""

import math

from shardplan.model.errors import ShardplanError
from shardplan.model.layouts.layout import Axes, Layout, Mesh

_REFUSALS = {
    "spec_length": "the two specs differ in length",
    "largest_indivisible": "the target's largest shard count does not divide the source's",
    "source_not_larger": "the source has no more shards than the target",
    "total_indivisible": "the target's number of shards does not divide the source's",
    "not_needed": "the shard counts of some dim have a common factor",
    "no_candidate": "no dim with a single axis loses shards",
    "crash": "a dim's target count does not divide its source count, where the original crashes",
}


class NoIntermediateShardingError(ShardplanError):
    """The rule gives no intermediate sharding. `outcome` names the test that failed."""

    def __init__(self, outcome: str) -> None:
        super().__init__(f"the pathways-utils rule gives no intermediate: {_REFUSALS[outcome]}")
        self.outcome = outcome


def gathered_axes(source: Layout, target: Layout) -> Axes:
    """The source's axes that the rule replicates, in mesh order."""
    have, want = source.counts, target.counts
    have, want = have or (1,) * len(want), want or (1,) * len(have)
    if len(have) != len(want):
        raise NoIntermediateShardingError("spec_length")
    dims = zip(source.spec, have, want, strict=False)
    candidates = {axes[0]: new for axes, old, new in dims if old > new and len(axes) == 1}
    failures = {
        "largest_indivisible": max(have, default=1) % max(want, default=1),
        "source_not_larger": math.prod(have) <= math.prod(want),
        "total_indivisible": math.prod(have) % math.prod(want),
        "not_needed": any(shared > 1 for shared in map(math.gcd, have, want)),
        "no_candidate": not candidates,
        "crash": any(new > 1 for new in candidates.values()),
    }
    for outcome, failed in failures.items():
        if failed:
            raise NoIntermediateShardingError(outcome)
    return tuple(axis for axis in source.mesh.names if axis in candidates)


def pathways_intermediate(source: Layout, target: Layout) -> Layout:
    """The rule's intermediate, with its axis names. Its replica axes come first in the mesh."""
    gathered, sizes = gathered_axes(source, target), source.mesh.shape
    names = {axis: f"{axis}_intermediate_split" if axis in gathered else axis for axis in sizes}
    replicas = {f"{axis}_intermediate_replica": sizes[axis] for axis in gathered}
    others = {names[axis]: 1 if axis in gathered else size for axis, size in sizes.items()}
    spec = [[names[axis] for axis in axes] for axes in source.spec]
    return Layout(Mesh(replicas | others, source.mesh.devices), spec, nested=source.nested)
