"""Seeded random chains of transforms, and what they mean on whole arrays by einops and numpy."""

import math
import random

import einops
import ml_dtypes
import numpy as np

from shardplan.formats.shardings import encode_layout
from shardplan.model.layouts.boxes import index
from shardplan.runtime.sharded_array import ShardedArray
from tests.reshard.cases import random_layout, random_mesh


def divisors(number):
    return [d for d in range(1, number + 1) if number % d == 0]


def random_rearrange(rng, shape):
    before, sizes = [], {}
    for dim, length in enumerate(shape):
        inner = rng.choice(divisors(length))
        factors = [length // inner, inner] if rng.random() < 0.6 else [length]
        before.append([f"a{dim}{i}" for i in range(len(factors))])
        sizes |= zip(before[-1], factors, strict=True)
    if rng.random() < 0.25:
        sizes["copy"] = rng.choice([2, 3])
    after = [[] for _ in range(rng.randint(1, 3))]
    for name in rng.sample(list(sizes), len(sizes)):
        rng.choice(after).append(name)
    sides = (" ".join(f"({' '.join(group)})" for group in side) for side in (before, after))
    return {"rearrange": " -> ".join(sides), "sizes": sizes}


def random_steps(rng, x):
    """Some steps, and the array after them."""
    steps = []
    for kind in rng.choices(
        ["rearrange", "slice", "pad", "multiply"], [4, 1, 1, 1], k=rng.randrange(4)
    ):
        dim = rng.randrange(x.ndim)
        if kind == "rearrange":
            steps.append(step := random_rearrange(rng, x.shape))
            x = einops.repeat(x, step["rearrange"], **step["sizes"])
        elif kind == "slice":
            start, stop = sorted(rng.sample(range(x.shape[dim] + 1), 2))
            steps.append({"slice": [start, stop], "dim": dim})
            x = x.take(range(start, stop), dim)
        elif kind == "pad":
            more = rng.randrange(5)
            steps.append({"pad": x.shape[dim] + more, "dim": dim})
            x = np.concatenate([x, np.zeros_like(x.take([0] * more, dim))], dim)
        else:
            steps.append({"multiply": (factor := rng.choice([-1.5, 0.3, 11.3]))})
            x = (x.astype(np.float32) * np.float32(factor)).astype(x.dtype)
    return steps, x


def quantized(x, dtype, block):
    """The quantised array and its scales, one block at a time."""
    widths = [width or size for width, size in zip(block, x.shape, strict=True)]
    counts = [math.ceil(size / width) for size, width in zip(x.shape, widths, strict=True)]
    top = np.float32(127 if dtype == "int8" else ml_dtypes.finfo(dtype).max)
    weights, scales = np.empty(x.shape, dtype), np.empty(counts, np.float32)
    for place in np.ndindex(*counts):
        part = index(tuple((i * w, (i + 1) * w) for i, w in zip(place, widths, strict=True)))
        values = x[part].astype(np.float32)
        scales[place] = np.abs(values).max() / top or 1
        ratios = np.clip(values / scales[place], -top, top)
        weights[part] = np.rint(ratios) if dtype == "int8" else ratios
    return weights, scales


def random_block(rng, layout, shape):
    """A block that no tile cuts."""
    block = []
    for dim, size in enumerate(shape):
        edges = [edge for edge in layout.spans(shape)[:, dim].ravel().tolist() if edge != size]
        widths = divisors(math.gcd(*edges)) or range(1, size + 2)
        block.append(None if rng.random() < 0.3 else rng.choice(widths))
    return block


def random_sync(seed, scale=1):
    """A problem, its whole sources, and its whole targets. `scale` multiplies the sources' dims."""
    rng, normal = random.Random(seed), np.random.default_rng(seed).normal
    shape = [scale * size for size in rng.choices([3, 4, 6, 8, 12], k=rng.randint(1, 2))]
    dtype, count = rng.choice(["float32", "bfloat16", "float16"]), rng.randint(1, 3)
    sources = {
        name: (normal(size=shape) * np.exp(normal(size=shape))).astype(dtype)
        for name in ("plain", *(f"{letter}.{i}" for letter in "ab" for i in range(count)))
    }
    part_seed, parts, arrays = rng.random(), [], []
    for letter in rng.choice(["a", "ab", "ab", "aba"]):
        stack = np.stack([sources[f"{letter}.{i}"] for i in range(count)])
        steps, x = random_steps(random.Random(part_seed), stack)
        parts.append({"from": letter + ".{i}", "steps": steps})
        arrays.append(x)
    dim = rng.randrange(x.ndim)
    shards = rng.choice(divisors(x.shape[dim]))
    pieces = zip(*(np.split(array, shards, dim) for array in arrays), strict=True)
    steps, x = random_steps(rng, np.concatenate([p for each in pieces for p in each], dim))
    unstack = x.ndim > 1 and len(x) < 7 and rng.random() < 0.6
    entry = {"from": parts, "concat": {"dim": dim, "shards": shards}, "steps": steps}
    transform = [entry | {"to": "c.{j}" if unstack else "c.0"}, {"from": "b.{i}", "to": None}]
    made = {f"c.{j}": row for j, row in enumerate(x if unstack else [x])}
    made["plain"] = sources["plain"]

    problem = {"arrays": dict.fromkeys(sources, shape), "dtype": dtype, "transform": transform}
    problem |= {"cast": {}, "quantize": {}, "rename": {"c.*": "d.*"}}
    layouts = {}
    for end, ranks in (
        ("source", dict.fromkeys(("a.*", "b.*", "plain"), len(shape))),
        ("target", {name: array.ndim for name, array in made.items()}),
    ):
        mesh = random_mesh(rng)
        nested = rng.random() < 0.2
        layouts = {
            name: random_layout(rng, mesh, rank, nested=nested) for name, rank in ranks.items()
        }
        rules = {name: encode_layout(layout)["spec"] for name, layout in layouts.items()}
        problem[end] = {
            "mesh": mesh.shape,
            "devices": mesh.devices,
            "nested": nested,
            "rules": rules,
        }
    targets = {}
    for name, array in made.items():
        final = name.replace("c.", "d.")
        if rng.random() < 0.4:
            problem["cast"][name] = rng.choice(["bfloat16", "float32"])
            array = array.astype(problem["cast"][name])
        if rng.random() < 0.5:
            rule = {"dtype": rng.choice(["int8", "float8_e4m3fn", "float8_e5m2"])}
            rule["block"] = random_block(rng, layouts[name], array.shape)
            problem["quantize"][name] = rule
            array, targets[final + "_scale"] = quantized(array, **rule)
        targets[final] = array
    problem |= {"donate": rng.random() < 0.5, "preallocated": rng.random() < 0.3}
    return problem, sources, targets


def split_sources(result, arrays):
    """Whole arrays, laid out as a plan expects them."""
    return {
        name: ShardedArray.split(arrays[name], source.layout)
        for entry in result.problem.arrays
        for name, source in zip(entry.source_names, entry.change.sources, strict=True)
    }
