"""Takes part in the job that a user started with mpiexec or srun."""

import atexit
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from mpi4py.util import pkl5

from shardplan.model.collective_cost import CostModel
from shardplan.model.errors import InputError, ShardplanError
from shardplan.runtime.backend import T, Task
from shardplan.runtime.mpi_transport import MPI, MpiTransport
from shardplan.runtime.transport import Call, failure
from shardplan.runtime.usage import Usage


def join(tasks: Sequence[Task[T]], costs: CostModel) -> list[tuple[T, Usage]]:
    """Runs this rank's task, and returns the outcomes of all ranks."""
    transport = _transport()
    if transport.comm.size != len(tasks):
        raise InputError(
            f"{len(tasks)} devices need {len(tasks)} ranks, but MPI sees {transport.comm.size}"
        )
    with _ending_the_job_on_failure():
        transport.agree(Call("job", tuple(range(len(tasks)))))
        outcome = transport.serve(tasks[transport.rank], costs)
        return list(pkl5.Intracomm(transport.comm).allgather(outcome))


def on_first_rank(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0, and returns its result or raises its error on every rank."""
    transport = _transport()
    outcome: T | ShardplanError | None = None
    with _ending_the_job_on_failure():
        try:
            outcome = function() if transport.rank == 0 else None
        except ShardplanError as error:
            outcome = error
        transport.agree(Call("once", tuple(range(transport.comm.size))))
        shared: T | ShardplanError = pkl5.Intracomm(transport.comm).bcast(outcome)
    if isinstance(shared, ShardplanError):
        raise shared
    return shared


@cache
def _transport() -> MpiTransport:
    transport = MpiTransport()

    @atexit.register
    def leave() -> None:
        if not MPI.Is_finalized():
            with _ending_the_job_on_failure():
                transport.finish()

    return transport


@contextmanager
def _ending_the_job_on_failure() -> Iterator[None]:
    """An exception would end only this rank, and leave the others waiting."""
    try:
        yield
    except BaseException as error:
        named = failure(MPI.COMM_WORLD.rank, error)
        print(f"error: {named}", file=sys.stderr, flush=True)
        MPI.COMM_WORLD.Abort(2 if isinstance(named, InputError) else 1)
