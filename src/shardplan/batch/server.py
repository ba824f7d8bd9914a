"""A process that has the planners imported, and forks one child for each task that it is sent.

It ends, with its child, as soon as the other end of its connection closes.
"""

import gc
import multiprocessing
import os
import platform
import resource
import signal
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from multiprocessing.connection import Connection, wait
from typing import IO

import psutil

from shardplan.batch.record import Failure, Record
from shardplan.batch.solving import carry_out
from shardplan.batch.task import Task
from shardplan.model.units import format_bytes
from shardplan.planners.registry import call_of
from shardplan.solvers.core import fork_server

_SECONDS_BETWEEN_SAMPLES = 0.2
_LOG_BYTES = 8000
_PACKAGES = ("shardplan", "ortools", "numpy", "onnxruntime")
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def serve(client: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            task = client.recv()
            call_of(task.run.command)
            gc.freeze()  # Or each child's first collection would copy all the imported pages.
            client.send(_supervise(task, client))


def _supervise(task: Task, client: Connection) -> Record:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.TemporaryFile() as log:
        started = time.monotonic()
        child = context.Process(target=_work, args=(task, sender, log, client))
        child.start()
        sender.close()
        process = psutil.Process(child.pid)
        try:
            record, peak = _watch(task, process, receiver, client)
        finally:
            for member in _family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            child.join()
        record = record or Record(status=Failure.CRASH, reason=_cause_of_death(child.exitcode or 0))
        record.wall_seconds = time.monotonic() - started
        record.peak_memory = peak
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        record.log = log.read().decode(errors="replace")
    record.host = f"{platform.node()} ({platform.machine()}, {os.cpu_count()} cores)"
    record.versions = _versions()
    record.finished = datetime.now(UTC).isoformat(timespec="seconds")
    return record


def _work(task: Task, sender: Connection, log: IO[bytes], client: Connection) -> None:
    client.close()
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    record = carry_out(task)
    fork_server.close_all()  # Only then does the time of their children count as ours.
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    record.cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    record.peak_memory = max(usage.ru_maxrss for usage in usages) * _MAXRSS_BYTES
    sender.send(record)


def _watch(
    task: Task, process: psutil.Process, receiver: Connection, client: Connection
) -> tuple[Record | None, int]:
    """Waits for a record, a death (None) or a limit. Returns the peak memory too."""
    deadline = time.monotonic() + task.seconds
    record: Record | None = None
    peak = 0
    while record is None:
        ready = wait([receiver, client], _SECONDS_BETWEEN_SAMPLES)
        if client in ready:
            raise EOFError
        if receiver in ready:
            try:
                record = receiver.recv()
            except (EOFError, OSError):
                break
        elif time.monotonic() > deadline:
            record = Record(status=Failure.TIMEOUT, reason=f"killed after {task.seconds:g} s")
        peak = max(peak, (record and record.peak_memory) or _resident_bytes(process))
        if task.memory and peak > task.memory:
            reason = f"used more than the limit of {format_bytes(task.memory)}"
            record = Record(status=Failure.OUT_OF_MEMORY, reason=reason)
    return record, peak


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [*process.children(recursive=True), process]


def _resident_bytes(process: psutil.Process) -> int:
    """That of the largest process. A sum would count the pages that forks share many times."""
    sizes = [0]
    for member in _family(process):
        with suppress(psutil.NoSuchProcess):
            sizes.append(member.memory_info().rss)
    return max(sizes)


def _cause_of_death(exit_code: int) -> str:
    if exit_code < 0:
        return f"the process died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"the process exited with status {exit_code}"


@cache
def _versions() -> str:
    packages = (f"{package} {version(package)}" for package in _PACKAGES)
    return ", ".join([*packages, f"python {platform.python_version()}"])


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
