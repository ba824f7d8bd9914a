"""The cluster arguments that all planners share."""

from dataclasses import replace

from shardplan.formats.cluster import read_cluster
from shardplan.formats.files import StrPath
from shardplan.formats.quantities import parse_bytes, parse_headroom
from shardplan.model.hardware.cluster import Cluster

ClusterLike = Cluster | StrPath


def load_cluster(
    cluster: ClusterLike, *, memory: int | str | None = None, headroom: float | str | None = None
) -> Cluster:
    """Reads presets or a TOML file, and sets each accelerator's memory and headroom if given."""
    if not isinstance(cluster, Cluster):
        cluster = read_cluster(cluster)
    if memory is not None:
        cluster = cluster.with_memory(parse_bytes(memory))
    if headroom is not None:
        spare = parse_headroom(headroom)
        devices = tuple(d if d.is_cpu else replace(d, headroom=spare) for d in cluster.devices)
        cluster = replace(cluster, devices=devices)
    return cluster
