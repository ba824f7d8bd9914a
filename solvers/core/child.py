"""Runs a search in a child process, so that an abort in native code loses nothing."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from shardplan.model.result import PlanT, ProblemT, Status
from shardplan.solvers.core.search import Search

SolverMethod = Callable[[Search[ProblemT, PlanT]], object]
"""Improves a search's plan and bound until the search is finished."""


def run_in_child(search: Search[ProblemT, PlanT], strategy: SolverMethod[ProblemT, PlanT]) -> None:
    """Repeats the child's findings on `search`, and kills the child at the deadline."""
    # Forking hands over the problem and users' callables without pickling them.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(search, strategy, sender))
    # The child must not collect inherited garbage: freeing an ONNX Runtime session, say, would
    # wait for ever on threads that the fork left behind.
    gc.freeze()
    try:
        child.start()
    finally:
        gc.unfreeze()
    sender.close()
    try:
        while search.status is not Status.OPTIMAL and search.remaining:
            if receiver.poll(min(search.remaining, 3600)):
                name, *arguments = receiver.recv()
                getattr(search, name)(*arguments)
    except (EOFError, OSError):
        child.join()
        if child.exitcode:
            search.note(f"the solver died with status {child.exitcode}; this is its last plan")
    finally:
        child.kill()
        child.join()
        receiver.close()


def _work(
    search: Search[ProblemT, PlanT], strategy: SolverMethod[ProblemT, PlanT], sender: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # Native solvers print, and standard output is kept for results.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    search.relay_to(sender.send)
    search.deadline -= min(1.0, 0.05 * search.remaining)  # Time to send the final bound.
    try:
        strategy(search)
    except Exception as error:
        search.note(f"the solver failed ({type(error).__name__}: {error}); this is its last plan")
    os._exit(0)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
