"""The backends by name."""

from shardplan.model.errors import InputError, unknown_name
from shardplan.model.hardware.cluster import Cluster
from shardplan.runtime.backend import Backend
from shardplan.runtime.mpi import Mpi
from shardplan.runtime.mpi_environment import launched_rank, launched_size
from shardplan.runtime.simulator import Simulator

_BACKENDS: dict[str, type[Backend]] = {"sim": Simulator, "mpi": Mpi}


def backend_type(name: str) -> type[Backend]:
    if name.lower() not in _BACKENDS:
        raise InputError(unknown_name("backend", name, _BACKENDS))
    return _BACKENDS[name.lower()]


def open_backend(name: str, devices: int | Cluster) -> Backend:
    """The backend called `name`, with one rank for each device."""
    return backend_type(name)(devices)


def own_rank(backend: Backend) -> int | None:
    """In a user's MPI job, the one rank whose data this process needs. Otherwise None."""
    joined = isinstance(backend, Mpi) and launched_size() == backend.size > 1
    return launched_rank() if joined else None


def owns_output(backend: str) -> bool:
    """Whether this process prints and writes files: in a user's MPI job, only rank 0 does.

    Ask before reading any input, so that a rank that cannot read it ends the whole job.
    """
    return backend_type(backend) is not Mpi or Mpi.job_rank() == 0
