"""Runs tasks on this machine or on a Dask cluster, and yields their records as they finish."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed

from shardplan.batch.record import Failure, Record
from shardplan.batch.servers import Servers
from shardplan.batch.task import Task
from shardplan.model.errors import InputError, ShardplanError

Finished = Generator[tuple[Task, Record], None, None]

_CONNECT_SECONDS = 10
_WORKER_SERVERS = Servers()
"""Those of this process, if it is a Dask worker. They end when it does."""


def run_locally(tasks: list[Task], jobs: int) -> Finished:
    """Yields each task with its record as it finishes, running `jobs` of them at a time."""
    servers = Servers()
    with ThreadPoolExecutor(jobs) as threads:
        try:
            futures = {threads.submit(servers.run, task): task for task in tasks}
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            servers.close()


def run_on_dask(tasks: list[Task], address: str) -> Finished:
    """The scheduler gives a dead worker's tasks to others, up to its `allowed-failures`."""
    try:
        import distributed
    except ImportError as error:
        raise InputError("a scheduler needs Dask: pip install 'shardplan[cluster]'") from error
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler at {address}: {error}") from error
    with client:
        futures = {client.submit(_run_on_worker, task, pure=False): task for task in tasks}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                record = future.result()
            except distributed.KilledWorker:
                record = Record(status=Failure.CRASH, reason="every Dask worker that took it died")
            except Exception as error:
                raise ShardplanError(f"the cluster failed, so the batch stops: {error}") from error
            yield futures.pop(future), record
            future.release()


def _run_on_worker(task: Task) -> Record:
    return _WORKER_SERVERS.run(task)
