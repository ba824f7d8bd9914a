"""The small messages by which MPI ranks agree on a call, and the deadlocks among those who wait.

Deadlocks are found by edge chasing (Chandy, Misra and Haas, 1983). A rank that has waited a while
sends a probe to the rank that it waits for, which passes it on if it waits too. A probe that comes
back has been round a cycle. It is dropped wherever the awaited header is already on its way, so
slow ranks and slow links are never taken for a deadlock.
"""

import os
import time
from collections import Counter
from typing import Any, NamedTuple

from mpi4py import MPI

from shardplan.runtime.transport import Call, deadlock

_HEADER, _PROBE = 0, 1
_SPIN_SECONDS = 2e-3
_SECONDS_BEFORE_PROBE = 0.5


class _Wait(NamedTuple):
    """`rank` is in `call`, and waits for a header from a peer that it has had `received` from."""

    rank: int
    call: str
    received: int


class Headers:
    """One rank's headers. Those between two ranks arrive in order."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm = comm.Dup()
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._sending: list[MPI.Request] = []
        self._probing: list[MPI.Request] = []

    def send(self, header: Any, peer: int) -> None:
        """Starts to send. `flush` waits for the end."""
        self._sending.append(self._comm.isend(header, peer, _HEADER))
        self._sent[peer] += 1

    def flush(self) -> None:
        """Waits until the headers have left. Call it only once their peers are sure to receive."""
        MPI.Request.Waitall(self._sending)
        self._sending.clear()

    def receive(self, peer: int, call: Call | None = None) -> Any:
        """Returns the peer's next header. Raises `ShardplanError` if `call` is in a deadlock."""
        start, has_probed = time.monotonic(), False
        while not (message := self._comm.improbe(peer, _HEADER)):
            os.sched_yield()  # Leave the core to the ranks that are still at work.
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                continue
            if call is not None:
                if waited > _SECONDS_BEFORE_PROBE and not has_probed:
                    self._probe([], peer, call)  # One will do: the last to wait closes the cycle.
                    has_probed = True
                self._pass_on_probes(peer, call)
            time.sleep(_SPIN_SECONDS / 10)
        self._received[peer] += 1
        return message.recv()

    def close(self) -> None:
        """Receives the probes that are left, as MPI requires before it ends. All ranks call it."""
        barrier = None
        while barrier is None or not barrier.Test():
            if message := self._comm.improbe(MPI.ANY_SOURCE, _PROBE):
                message.recv()
            if barrier is None and MPI.Request.Testall(self._probing):
                barrier = self._comm.Ibarrier()
            os.sched_yield()

    def _probe(self, path: list[_Wait], peer: int, call: Call) -> None:
        wait = _Wait(self._comm.rank, str(call), self._received[peer])
        self._probing = [request for request in self._probing if not request.Test()]
        self._probing.append(self._comm.issend([*path, wait], peer, _PROBE))

    def _pass_on_probes(self, peer: int, call: Call) -> None:
        while message := self._comm.improbe(MPI.ANY_SOURCE, _PROBE):
            path: list[_Wait] = message.recv()
            if self._sent[path[-1].rank] > path[-1].received:
                continue
            ranks = [wait.rank for wait in path]
            if self._comm.rank in ranks:
                cycle = path[ranks.index(self._comm.rank) :]
                raise deadlock({wait.rank: wait.call for wait in cycle})
            self._probe(path, peer, call)
