"""The backends by name."""

from shardplan.model.cluster import Cluster
from shardplan.model.errors import InputError, unknown_name
from shardplan.runtime.backend import Backend
from shardplan.runtime.simulator import Simulator

BACKENDS: dict[str, type[Backend]] = {"sim": Simulator}


def open_backend(name: str, devices: int | Cluster) -> Backend:
    """The backend called `name`, with one rank for each device."""
    if name.lower() not in BACKENDS:
        raise InputError(unknown_name("backend", name, BACKENDS))
    return BACKENDS[name.lower()](devices)
