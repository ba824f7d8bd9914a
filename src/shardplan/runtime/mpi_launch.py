"""Starts MPI ranks on this host. Run as a module, it is one of those ranks.

The caller and its ranks share a folder, which holds each rank's task and result, and the first
failure. Each rank is a watcher and a forked worker, because a killed process cannot name itself.
"""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from shardplan.model.communication.cost import CostModel
from shardplan.model.errors import InputError, ShardplanError
from shardplan.runtime.backend import T, Task
from shardplan.runtime.mpi_environment import find_mpiexec, launched_rank, local_environment
from shardplan.runtime.transport import failure
from shardplan.runtime.usage import Usage

_FAILURE, _LOCK, _LOG = "failure", "lock", "log"
_GRACE_SECONDS = 5


def launch(tasks: Sequence[Task[T]], costs: CostModel) -> list[tuple[T, Usage]]:
    """Runs each task on a rank of its own. What the ranks print goes to standard error."""
    with tempfile.TemporaryDirectory(prefix="shardplan-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for rank, task in enumerate(tasks):
            try:
                _store(folder / f"{rank}.task", (task, costs))
            except (TypeError, pickle.PicklingError) as error:
                raise InputError(f"rank {rank}'s program cannot be sent to it: {error}") from error
        status = _run_mpiexec(folder, len(tasks))
        printed = (folder / _LOG).read_text(errors="replace")
        if (folder / _FAILURE).exists():
            raise _load(folder / _FAILURE)
        results = [folder / f"{rank}.result" for rank in range(len(tasks))]
        if not all(result.exists() for result in results):
            raise ShardplanError(f"mpiexec ended with status {status}: {printed.strip()[-2000:]}")
        sys.stderr.write(printed)
        return [_load(result) for result in results]


def _run_mpiexec(folder: Path, num_ranks: int) -> int:
    rank = [sys.executable, "-P", "-m", __name__, str(folder)]
    with (folder / _LOCK).open("w") as lock, (folder / _LOG).open("w") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks end when it is released, however that comes.
        mpiexec = subprocess.Popen(
            [find_mpiexec(), "-n", str(num_ranks), *rank],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=local_environment(num_ranks),
            start_new_session=True,
        )
        try:
            while mpiexec.poll() is None and not (folder / _FAILURE).exists():
                with suppress(subprocess.TimeoutExpired):
                    mpiexec.wait(0.1)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
            with suppress(subprocess.TimeoutExpired):
                mpiexec.wait(_GRACE_SECONDS)
            mpiexec.kill()
    return mpiexec.wait()


def _watch(folder: Path, rank: int) -> NoReturn:
    watcher_gone, watcher_alive = os.pipe()
    worker = os.fork()
    if not worker:
        os.close(watcher_alive)
        killed = ShardplanError(f"rank {rank} was killed")
        _after(lambda: os.read(watcher_gone, 1), lambda: _fail(folder, killed))
        _work(folder, rank)
        # Not os._exit, by which multiprocessing ends a child: MPICH signs off from mpiexec in a C
        # exit handler. Without that, mpiexec kills the other ranks and prints "BAD TERMINATION".
        sys.exit(0)
    lock = os.open(folder / _LOCK, os.O_RDONLY)
    _after(lambda: fcntl.flock(lock, fcntl.LOCK_SH), lambda: os.kill(worker, signal.SIGKILL))
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if status < 0:
        _fail(folder, ShardplanError(f"rank {rank} was killed by signal {-status}"))
    if not (folder / f"{rank}.result").exists():
        _fail(folder, failure(rank, SystemExit(status)))
    os._exit(0)


def _work(folder: Path, rank: int) -> None:
    try:
        from shardplan.runtime.mpi_transport import MpiTransport

        task, costs = _load(folder / f"{rank}.task")
        transport = MpiTransport()
        _store(folder / f"{rank}.result", transport.serve(task, costs))
        transport.finalize()
    except BaseException as error:
        named = failure(rank, error)
        named.add_note(traceback.format_exc())
        _fail(folder, named)


def _after(wait: Callable[[], object], then: Callable[[], object]) -> None:
    threading.Thread(target=lambda: (wait(), then()), daemon=True).start()


def _fail(folder: Path, error: ShardplanError) -> NoReturn:
    """Only the first failure is kept, since the later ones follow from it."""
    with suppress(OSError):
        draft = folder / f"{os.getpid()}.failure"
        _store(draft, error)
        (folder / _FAILURE).hardlink_to(draft)
    os._exit(1)


def _store(path: Path, content: object) -> None:
    """A file that exists is whole, however its writer ends."""
    draft = path.with_name(f"{path.name}.part")
    with draft.open("wb") as file:
        cloudpickle.dump(content, file)
    draft.replace(path)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), launched_rank())
