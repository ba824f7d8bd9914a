"""Forking, where that is safe. Unlike multiprocessing's, it also works in a pool's worker."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import psutil


def can_fork() -> bool:
    """Whether this process has one thread, those of native libraries counted, and no JAX."""
    has_jax = "jax" in sys.modules
    return hasattr(os, "fork") and not has_jax and psutil.Process().num_threads() == 1


def fork(work: Callable[[], object], closing: Iterable[Connection] = ()) -> int:
    """Runs `work` in a child that first closes the parent's connections. Returns its pid."""
    # The child must not collect inherited garbage: freeing an ONNX Runtime session, say, would
    # wait for ever on threads that the fork left behind.
    gc.freeze()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    if child := os.fork():
        gc.unfreeze()
        return child
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for connection in closing:
            connection.close()
        work()
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def stop(child: int) -> int | None:
    """Kills a child and returns its exit status, or None if other code has collected that."""
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return None


def end_with(connection: Connection) -> None:
    """Ends this process once the other end closes. Nothing more may be sent from there."""

    def watch() -> None:
        wait([connection])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
