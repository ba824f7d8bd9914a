"""A run with what it takes to carry it out in another process, perhaps on another host."""

from pathlib import Path
from typing import NamedTuple

from shardplan.batch.runs import Run


class Task(NamedTuple):
    """The run's process is killed after `seconds`, or when it holds more than `memory` bytes."""

    run: Run
    folder: Path
    import_path: tuple[str, ...]
    seconds: float
    memory: int | None
