"""How MPI jobs end: silently when they are right, and with names when ranks wait in a cycle.

python experiments/mpi_endings.py [JOBS]
"""

import io
import random
import sys
import time
from contextlib import redirect_stderr

from shardplan import ShardplanError
from shardplan.runtime import Mpi


def meet_in_random_groups(world, seed):
    """All ranks follow one order of meetings, so none is stuck. Every wait sends a probe."""
    from shardplan.runtime import mpi_headers

    mpi_headers._SECONDS_BEFORE_PROBE = 0
    order, pauses = random.Random(seed), random.Random(f"{seed} {world.rank}")
    for _ in range(100):
        group = order.sample(range(world.size), order.randint(2, 3))
        if world.rank in group:
            time.sleep(pauses.choice([0, 0, 0.01]))
            world.split([group]).barrier()


def wait_in_a_cycle(world):
    world.receive((world.rank + 1) % world.size)


def main(num_jobs):
    noisy = 0
    for seed in range(num_jobs):
        with redirect_stderr(io.StringIO()) as printed:
            Mpi(4).run(meet_in_random_groups, [seed] * 4)
        noisy += bool(printed.getvalue())
    print(f"{num_jobs} right jobs ended, of which {noisy} printed something")
    for size in (3, 4, 8):
        start = time.perf_counter()
        try:
            Mpi(size).run(wait_in_a_cycle)
        except ShardplanError as error:
            named = str(error).count("waits in")
            print(f"a cycle of {size}: {named} ranks named in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
