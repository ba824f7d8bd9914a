"""Seeded random layouts, and the benchmark cases."""

import json
import math
import os
import runpy

from shardplan.formats.cluster import read_cluster
from shardplan.model.layouts.layout import Layout, Mesh

MESHES = [(1,), (2,), (3,), (4,), (2, 2), (6,), (2, 3), (3, 2), (8,), (2, 4), (2, 1, 2), (2, 2, 2)]


def seeds(default):
    return range(int(os.environ.get("SHARDPLAN_SEEDS", default)))


def load_cases(shared, name):
    return json.loads((shared / "data" / "reshard" / f"{name}_cases.json").read_text())


def checker(shared):
    return runpy.run_path(str(shared / "checkers" / "score_reshard.py"))["score"]


def random_mesh(rng, num_devices=10):
    sizes = rng.choice(MESHES)
    count = math.prod(sizes)
    first = rng.randrange(num_devices - count + 1)
    choices = [range(count), range(first, first + count), rng.sample(range(num_devices), count)]
    return Mesh(dict(zip("xyz", sizes, strict=False)), rng.choice(choices))


def random_layout(rng, mesh, rank, partial=0.0, nested=0.0):
    spec, pending = [[] for _ in range(rank)], []
    for axis in rng.sample(mesh.names, len(mesh.names)):
        if rng.random() < partial:
            pending.append(axis)
        elif rank and rng.random() < 0.75:
            rng.choice(spec).append(axis)
    return Layout(mesh, spec, pending, nested=rng.random() < nested)


def random_cluster(rng):
    return read_cluster(rng.choice(["10xl4", "5x2xh100", "3x4xa100", "2x5xmi300x"]))


def random_case(rng, even=False):
    """Meshes on the same, overlapping or disjoint devices. Unless `even`, anything else too."""
    sizes = [24, 48] if even else [0, 1, 5, 7, 12, 13, 24, 24, 24]
    shape = [rng.choice(sizes) for _ in range(rng.choice([1, 2, 2, 3] + [0] * (not even)))]
    odd = 0.0 if even else 0.2
    source = random_layout(rng, random_mesh(rng), len(shape), odd, odd)
    mesh = rng.choice([source.mesh, random_mesh(rng)])
    target = random_layout(rng, mesh, len(shape), nested=odd)
    if mesh == source.mesh and rng.random() < 0.5:
        kept = [axis for axis in source.partial if axis in target.replicated]
        target = Layout(mesh, target.spec, kept, target.nested)
    dtype = rng.choice(["float32", "bfloat16", "int8"])
    return {"shape": shape, "dtype": dtype, "source": source, "target": target}


def larger_tile(case):
    itemsize = {"float32": 4, "bfloat16": 2, "int8": 1}[case["dtype"]]
    tiles = (case[end].tile_shape(case["shape"]) for end in ("source", "target"))
    return itemsize * max(map(math.prod, tiles))
