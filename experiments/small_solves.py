"""Times small solves that need a solver's process: the first of a script, and the later ones.

usage: python experiments/small_solves.py

Run it again with OPENBLAS_NUM_THREADS=1, which lets the script itself be forked.
"""

import statistics
import time

import shardplan

if __name__ == "__main__":
    graph, place = shardplan.generate_graph(8, ccr=0.5, seed=1), shardplan.place
    seconds = []
    for _ in range(21):
        started = time.perf_counter()
        place(graph, cluster="t4+cpu", objective="throughput", method="cpsat", workers=1)
        seconds.append(time.perf_counter() - started)
    print(f"first {seconds[0]:.3f} s, median of the next 20 {statistics.median(seconds[1:]):.3f} s")
