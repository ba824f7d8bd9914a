"""A batch's progress on standard error."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich import progress
from rich.console import Console

from shardplan.batch.runner import BatchState

_SECONDS_BETWEEN_LINES = 5.0


def tally(state: BatchState) -> str:
    """How many runs ended in each way, as in "3 optimal, 1 timeout"."""
    return ", ".join(f"{count} {status}" for status, count in state.statuses.most_common())


@contextmanager
def batch_progress() -> Iterator[Callable[[BatchState], None]]:
    """A bar on a terminal, and otherwise a line now and then."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=math.inf,
    )
    task = bar.add_task("reading the suite", total=None)
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def show(state: BatchState) -> None:
        nonlocal next_line
        total = state.ran + len(state.pending)
        bar.update(task, description=tally(state), completed=state.ran, total=total)
        if not console.is_terminal and state.ran and time.monotonic() >= next_line:
            click.echo(f"{state.ran}/{total}  {tally(state)}", err=True)
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    with bar:
        yield show
