"""What the ranks of the tests run. MPI ranks import this, so it imports little."""

import itertools
import os
import signal
import sys
import time

import numpy as np

from shardplan.model.communication.collectives import Collective
from shardplan.model.communication.schedules import algorithms
from shardplan.runtime.reductions import DTYPES, parse_dtype

BIAS_CASES = list(
    itertools.product(DTYPES, ["sum", "prod", "min", "max", "avg"], [0, 5, 384], [False, True])
)


def bias_operands(dtype, op, count, rank, num_ranks):
    """A rank's input and its own bias, whose reduction is the same in any order."""
    dtype, index = parse_dtype(dtype), np.arange(count)
    turn, is_integer = (index + rank) % num_ranks, dtype.kind in "iu"
    bias = 2 + (index + rank) % 2
    if op == "prod":  # Odd integers never wrap to zero, and powers of two are never rounded.
        array = np.where(turn < (num_ranks if is_integer else 2), 3 if is_integer else 2, 1)
        bias = 2 * bias - 1 if is_integer else 2 * bias - 2
    elif op in ("min", "max"):
        array, bias = 4 + turn % 2, bias if op == "min" else bias + 4
    elif is_integer or (op == "sum" and dtype.itemsize > 1):
        array = 1 + (index * 7 + rank) % 13
    else:  # With two terms, there is only one rounding.
        array = turn < 2
    return array.astype(dtype), bias.astype(dtype)


def bias_matrix(world, group_sizes):
    results = {}
    for size in (size for size in group_sizes if world.rank < size):
        group = world.split([range(size)])
        names = itertools.cycle([None, *algorithms(Collective.ALL_REDUCE, (0,) * size)])
        for case, name in zip(BIAS_CASES, names, strict=False):
            dtype, op, count, in_place = case
            array, bias = bias_operands(dtype, op, count, group.rank, size)
            out = array if in_place else None
            result = group.all_reduce(array, op, bias, out=out, algorithm=name)
            assert (result is array) == in_place
            assert (bias == bias_operands(dtype, op, count, group.rank, size)[1]).all()
            results[size, *case] = result
    return results


def large_bias(world):
    """The distinct values of 64 MiB results, for each rank's bias of 10 times its rank plus 10."""
    array = np.full(2**24, world.rank + 1, np.float32)
    bias = np.full_like(array, 10 * world.rank + 10)
    results = world.all_reduce(array, bias=bias), world.all_reduce(array, bias=bias, out=array)
    return [(result.min(), result.max()) for result in results]


def random_input(dtype, rank, count=61):
    """Integers over their whole range; floats with a NaN on some ranks, and one on all."""
    rng, dtype = np.random.default_rng(rank), parse_dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype)
    array = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
    array[[0, 1 + rank]] = np.nan
    return array.astype(dtype)


def random_reductions(world):
    return {
        (dtype, op): world.all_reduce(
            random_input(dtype, world.rank), op, scalar=2 if op == "premulsum" else None
        )
        for dtype in DTYPES
        for op in ["sum", "prod", "min", "max", "avg", "premulsum"]
    }


def matrix(rank, rows):
    return np.arange(rows * 3, dtype=np.int32).reshape(rows, 3) + 1000 * rank


def tour(world, groups):
    """Every collective on side-by-side sub-groups, with rank 1 as the root."""
    group = world.split(groups)
    rank, size = group.rank, group.size
    own, counts = matrix(world.rank, 2 * size), list(range(size))
    strided = np.zeros((3, 2 * size), np.int32).T
    after, before = (rank + 1) % size, (rank - 1) % size
    results = {
        "all_reduce": group.all_reduce(own, "max"),
        "reduce": group.reduce(own, root=1),
        "broadcast": group.broadcast(own, root=1),
        "all_gather": group.all_gather(own),
        "all_gather_uneven": group.all_gather(own[:rank], counts=counts),
        "reduce_scatter": group.reduce_scatter(own),
        "reduce_scatter_uneven": group.reduce_scatter(own[: sum(counts)], counts=counts),
        "all_to_all": group.all_to_all(own),
        "all_to_all_uneven": group.all_to_all_uneven([own[: rank + peer] for peer in counts]),
        "gather": group.gather(own, root=1),
        "scatter": group.scatter(own if rank == 1 else None, root=1),
        "permute": group.permute(own, [*range(1, size), 0]),
        "exchange": group.exchange(
            [(after, own[::-1]), (after, own[0] > 1)], [(before, strided), (before, None)]
        ),
    }
    if rank == 0:
        group.send(own.T, 1)
    results["receive"] = group.receive(0) if rank == 1 else None
    return results


def misbehave(world, how, folder=None):
    """Rank 1 breaks the job, while the others wait for it in an all-reduce."""
    if folder:
        (folder / str(os.getpid())).touch()
        (folder / str(os.getppid())).touch()
    world.barrier()
    array = np.ones(4, np.float32)
    match how if world.rank == 1 else None:
        case "raise":
            raise KeyError("oops")
        case "exit":
            sys.exit(0)
        case "vanish":
            os._exit(0)
        case "return":
            return
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "kill watcher":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        case "shape":
            array = array.reshape(2, 2)
        case "dtype":
            array = array.view(np.int32)
        case "collective":
            world.all_gather(array)
    world.all_reduce(array)


def send_in_a_cycle(world):
    world.send(np.ones(1), (world.rank + 1) % world.size)


def meet_in_a_cycle(world):
    """Ranks 1 to 3 each wait for the next. Rank 4 waits for rank 3, and rank 0 ends."""
    pairs = {1: [1, 2], 2: [2, 3], 3: [3, 1], 4: [4, 3]}
    if pair := pairs.get(world.rank):
        world.split([pair]).barrier()


def relay_slowly(world):
    """A ring of waits that is open at rank 0, which takes long before it sends and after."""
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    if world.rank == 0:
        time.sleep(0.7)
        world.send(np.array([0]), after)
        return world.receive(before)[0]
    received = world.receive(before)[0]
    time.sleep(0.7 if after == 0 else 0)
    world.send(np.array([world.rank]), after)
    return received
