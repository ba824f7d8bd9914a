"""Heuristics that suites in these tests name. Each one puts every node on the first device."""

import os
import time
from pathlib import Path


def first_device(problem, limits):
    return (0,) * problem.num_nodes


def logged(problem, limits, log, stall_at=None):
    """Logs its seed and process. With the seed `stall_at`, it hangs on the first attempt."""
    attempts = [line.split()[0] for line in Path(log).read_text().splitlines()]
    with Path(log).open("a") as file:
        print(limits.seed, os.getpid(), file=file)
    if limits.seed == stall_at and str(limits.seed) not in attempts:
        time.sleep(600)
    return first_device(problem, limits)


def misbehaving(problem, limits, how):
    print("about to", how)
    if how == "crash":
        os.kill(os.getpid(), 9)
    elif how == "hang":
        time.sleep(600)
    elif how == "hoard":
        hoard = b"x" * 600_000_000
        time.sleep(600)
        return hoard
    elif how == "interrupt":
        raise KeyboardInterrupt
    raise ZeroDivisionError("a slip")
