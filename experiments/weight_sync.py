"""Weight syncs with transforms: every shard against an independent checker, bytes, and time.

Usage: python experiments/weight_sync.py DATA CHECKER [SEEDS]
"""

import gzip
import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np

import shardplan
from shardplan.model.layouts import boxes, layout, pieces
from shardplan.model.weight_sync import tracing

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.weight_sync.cases import random_sync, split_sources

SPARE = 2**28


def read(path):
    return json.loads(
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    )


def checked(checker, problem, **options):
    """Asserts that every shard is the checker's. Returns its count of bytes, with `plain`."""
    result = shardplan.reshard(problem, method="greedy", **options)
    arrays = checker["random_arrays"](problem)
    moved = shardplan.apply(result, split_sources(result, arrays))
    expected = checker["targets"](problem, arrays)
    assert moved.keys() == expected.keys()
    for name, (array, tiles) in expected.items():
        assert moved[name].shards.keys() == tiles.keys()
        for device, tile in tiles.items():
            shard, wanted = moved[name].shards[device], array[tile]
            assert (shard.shape, shard.dtype) == (wanted.shape, wanted.dtype), name
            assert shard.tobytes() == wanted.tobytes(), name
    figures = checker["score"](problem, {"steps": shardplan.transfers(result)})
    assert figures["received_bytes"] == result.details["received_bytes"]
    return figures | {"plain": checker["busiest"](checker["needs"](problem), "plain")}


def timed(problem):
    """CPU seconds to read and plan, with nothing cached."""
    for cached in (boxes.halves, layout._spans, layout._tiles, pieces.missing_pieces, tracing.grid):
        cached.cache_clear()
    started = time.process_time()
    shardplan.reshard(problem, method="greedy")
    return time.process_time() - started


def without_transforms(problem):
    """The same sources, split along their first dim on the target's last axis."""
    plain = {key: value for key, value in problem.items() if key not in ("transform", "quantize")}
    target = problem["target"]
    return plain | {"target": target | {"rules": {"*": list(target["mesh"])[-1:]}}}


def full_size(name, problem, figures):
    pairs = [(timed(problem), timed(without_transforms(problem))) for _ in range(3)]
    seconds, plain_seconds = np.min(pairs, axis=0)
    print(f"{name}: greedy {seconds:.2f} CPU s, without transforms {plain_seconds:.2f}")
    for spare in (None, SPARE):
        result = shardplan.reshard(problem, method="greedy", spare=spare)
        received = result.details["received_bytes"]
        above = np.array([*result.evaluation.memory.values()]) - np.max(result.problem.resident, 0)
        print(
            f"  spare {spare}: {received / 1e9:.3f} GB, {received / figures['plain_bytes']:.4f} of "
            f"plain, gather {result.details['gather_received_bytes'] / 1e9:.1f} GB; peak "
            f"{above.max():,} above the tiles; gap {result.gap:.2%}; {result.baselines}"
        )


def random_chains(checker, seeds):
    rows = []
    for seed in range(seeds):
        problem, _, _ = random_sync(seed, scale=4)
        figures = checked(checker, problem, cluster=["10xl4", "5x2xh100"][seed % 2])
        if figures["plain"]:
            ratios = [figures[key] / figures["plain"] for key in ("weight_bytes", "received_bytes")]
            text = json.dumps(problem["transform"][0])
            repeats = "copy" in text or text.count('"a.{i}"') > 1
            rows.append((bool(problem["quantize"]) * (1 + repeats), *ratios))
    table = np.array(rows)
    print(f"{seeds} random chains match; bytes over plain as median, 90th percentile and worst")
    for label, quantised, column in (
        ("unquantised", 0, 2),
        ("quantised, weights alone", 1, 1),
        ("quantised, with scales and maxima", 1, 2),
        ("quantised and repeated, weights alone", 2, 1),
        ("quantised and repeated, with scales and maxima", 2, 2),
    ):
        ratios = table[table[:, 0] == quantised, column]
        spread = np.percentile(ratios, [50, 90, 100]).round(2)
        print(f"  {label}: {spread}, over 1.5 in {(ratios > 1.5).sum()} of {len(ratios)}")


def main(data, checker, seeds):
    folder = data / "reshard" / "sync_cases"
    for name, figures in read(folder / "figures.json").items():
        if ".tiny" in name:
            found = checked(checker, read(folder / name))
            print(f"{name}: matches, {found['received_bytes'] / found['plain']:.3f} of plain")
        else:
            full_size(name, read(folder / name), figures)
    random_chains(checker, seeds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), runpy.run_path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 300)
