"""Times float32 all-reduce on both backends against plain numpy and bare mpi4py.

python experiments/collective_speed.py
"""

import time
from collections.abc import Callable
from statistics import median

import numpy as np

from shardplan.model.units import format_seconds
from shardplan.runtime import Communicator, Mpi, Simulator
from shardplan.runtime.reductions import Array

MIB = 2**20


def race(calls: list[Callable[[], object]], runs: int, before: Callable[[], object]) -> list[float]:
    """Each call's median seconds. They take turns, and the first turn is not counted."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(runs + 1):
        for call, own in zip(calls, times, strict=True):
            before()
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [median(own[1:]) for own in times]


def show(label: str, ours: float, theirs: float) -> None:
    print(f"{label:34}{format_seconds(ours):>12}{format_seconds(theirs):>12}{ours / theirs:8.2f}")


def simulator_against_numpy() -> None:
    arrays = [np.full(16 * MIB, rank, np.float32) for rank in range(8)]
    simulator, total = Simulator(8), np.empty_like(arrays[0])

    def add_up() -> Array:
        np.add(arrays[0], arrays[1], out=total)
        for array in arrays[2:]:
            np.add(total, array, out=total)
        return total

    def numpy_fresh() -> list[Array]:
        add_up()
        return [total.copy() for _ in arrays]

    def numpy_in_place() -> None:
        add_up()
        for array in arrays:
            array[...] = total

    def in_place() -> None:
        simulator.run(lambda world, array: world.all_reduce(array, out=array), arrays)

    calls = [lambda: simulator.all_reduce(arrays), numpy_fresh, in_place, numpy_in_place]
    times = race(calls, runs=7, before=lambda: None)
    show("sim, 8 x 64 MiB, new arrays", *times[:2])
    show("sim, 8 x 64 MiB, in place", *times[2:])


def against_mpi4py(world: Communicator, size: int, in_place: bool) -> list[float]:
    from mpi4py import MPI

    array = np.full(size // 4, 0, np.float32)
    out = array if in_place else array.copy()
    calls = [
        lambda: world.all_reduce(array, out=out),
        lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE if in_place else array, out),
    ]
    return race(calls, runs=15 if size > MIB else 200, before=MPI.COMM_WORLD.Barrier)


def mpi_against_mpi4py() -> None:
    sizes = {"1 KiB": 1024, "1 MiB": MIB, "4 MiB": 4 * MIB, "16 MiB": 16 * MIB, "64 MiB": 64 * MIB}
    cases = {
        f"mpi, 2 x {name}{', in place' * in_place}": (size, in_place)
        for name, size in sizes.items()
        for in_place in (False, True)
    }
    by_rank = Mpi(2).run(lambda world: [against_mpi4py(world, *case) for case in cases.values()])
    for label, times in zip(cases, np.max(by_rank, axis=0), strict=True):
        show(label, *times)


def many_ranks() -> None:
    arrays = [np.full(2**14, rank, np.float32) for rank in range(1024)]
    for algorithm in (None, "ring"):
        start = time.perf_counter()
        results = Simulator(1024).all_reduce(arrays, algorithm=algorithm)
        seconds = time.perf_counter() - start
        assert all((result == 1023 * 512).all() for result in results)
        print(f"sim, 1,024 x 64 KiB, {algorithm or 'chosen':13}{format_seconds(seconds):>12}")


if __name__ == "__main__":
    print(f"{'':34}{'shardplan':>12}{'baseline':>12}{'ratio':>8}")
    simulator_against_numpy()
    mpi_against_mpi4py()
    many_ranks()
