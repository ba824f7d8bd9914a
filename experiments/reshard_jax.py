"""`shardplan.jax.as_function` on the XLA cases with 8 or 16 devices, beside a jitted identity.

Usage: python experiments/reshard_jax.py DATA check|time [EVERY]

`check` compares values and shardings on small arrays, and the compiled bytes at full size.
`time` runs the cases with 8 devices at 16 to 32 MiB, or one in EVERY, taking turns with XLA.
"""

import json
import math
import sys
import time
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
from jax.sharding import AxisType

import shardplan
import shardplan.jax
from shardplan.formats.shardings import as_layout
from shardplan.jax.shardings import jax_sharding

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.reshard.hlo import collectives

jax.config.update("jax_num_cpu_devices", 16)


def planned(case, shape):
    ends = {end: as_layout(case[end]) for end in ("source", "target")}
    larger = max(math.prod(layout.tile_shape(shape)) for layout in ends.values()) * 4
    options = {"collectives_only": True, "objective": "bytes", "memory": 2 * larger}
    return shardplan.reshard({"shape": shape, **ends}, method="shortest-path", **options), larger


def shrunk(case, elements):
    """The case's shape with its longest dims halved, as far as every split of them allows."""
    shape, devices = list(case["shape"]), len(case["source"]["devices"])
    while math.prod(shape) > elements and (even := [n for n in shape if n % (2 * devices) == 0]):
        shape[shape.index(max(even))] //= 2
    return shape


def shardings(case, axis_type=AxisType.Auto):
    like = jax.sharding.AbstractMesh((1,), ("any",), (axis_type,))
    return [jax_sharding(as_layout(case[end]), like) for end in ("source", "target")]


def check(cases):
    ours, theirs = [], []
    for number, case in enumerate(cases):
        source, target = shardings(case, [AxisType.Auto, AxisType.Explicit][number % 2])
        shape = shrunk(case, 2**16)
        function = shardplan.jax.as_function(planned(case, shape)[0])
        whole = np.arange(math.prod(shape), dtype=np.int32).view(np.float32).reshape(shape)
        for call in (function, jax.jit(function, out_shardings=target)):
            moved = call(jax.device_put(whole, source))
            assert moved.sharding.is_equivalent_to(target, len(shape)), case["id"]
            for shard in moved.addressable_shards:
                assert np.asarray(shard.data).tobytes() == whole[shard.index].tobytes(), case["id"]
        result, _ = planned(case, case["shape"])
        function = jax.jit(shardplan.jax.as_function(result), out_shardings=target)
        given = jax.ShapeDtypeStruct(case["shape"], np.float32, sharding=source)
        found = collectives(function.lower(given).compile())
        assert [kind for kind, _ in found] == [s.kind for s in result.plan if s.kind != "slice"]
        ours.append(sum(size for _, size in found))
        theirs.append(case["xla_received_bytes"] * 4 // jax.numpy.dtype(case["dtype"]).itemsize)
        assert ours[-1] <= result.objective, case["id"]
    ratios = [a / b for a, b in zip(ours, theirs, strict=True) if b]
    print(f"{len(cases)} cases are right, and have the plan's collectives and at most its bytes")
    print(
        f"bytes over XLA's: {sum(ours) / sum(theirs):.3f} in total, geometric mean "
        f"{geometric_mean(ratios):.3f}, worst {max(ratios):.2f}"
    )


def measured(case):
    """Speed-ups in wall and CPU time, and both programs' temporary bytes over the larger tile."""
    shape, (source, target) = shrunk(case, 2**23), shardings(case)
    result, larger = planned(case, shape)
    array = jax.device_put(np.ones(shape, np.float32), source)
    programs = [
        jax.jit(function, out_shardings=target).lower(array).compile()
        for function in (shardplan.jax.as_function(result), lambda x: x)
    ]
    times = np.empty((8, 2, 2))
    for turn, side in np.ndindex(times.shape[:2]):
        started = time.perf_counter(), time.process_time()
        programs[side](array).block_until_ready()
        times[turn, side] = np.subtract((time.perf_counter(), time.process_time()), started)
    ours, theirs = np.median(times[1:], axis=0)
    row = [*theirs / ours, *(p.memory_analysis().temp_size_in_bytes / larger for p in programs)]
    kinds = " ".join(step.kind for step in result.plan)
    print(case["id"], f"{ours[0] * 1e3:.0f} ms", np.round(row, 2), kinds, flush=True)
    return row


def benchmark(cases):
    rows = np.array([measured(case) for case in cases])
    replicates = np.array([case["xla_full_remat"] for case in cases])
    for label, some in (("XLA replicates", rows[replicates]), ("elsewhere", rows[~replicates])):
        wall, cpu, ours, theirs = some.T
        print(
            f"{label}, {len(some)} cases: {geometric_mean(wall):.2f} times faster "
            f"({wall.min():.2f} to {wall.max():.2f}), {geometric_mean(cpu):.2f} in CPU time; "
            f"temporary bytes {ours.mean():.2f} (at most {ours.max():.2f}) against "
            f"{theirs.mean():.2f} ({theirs.max():.2f})"
        )


if __name__ == "__main__":
    listed = json.loads((Path(sys.argv[1]) / "reshard" / "xla_cases.json").read_text())
    every = int(sys.argv[3]) if sys.argv[3:] else 1
    if sys.argv[2] == "check":
        check([case for case in listed if len(case["source"]["devices"]) in (8, 16)][::every])
    else:
        moving = (case for case in listed if case["floor_bytes"])
        benchmark([case for case in moving if len(case["source"]["devices"]) == 8][::every])
