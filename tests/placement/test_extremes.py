"""Figures at which floats and 64-bit integers give way."""

import random
import sys

import pytest

import shardplan
from shardplan.model.errors import InputError
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.hardware.device import Device
from shardplan.planners.placement.json_format import decode_problem


def gpu_and_cpu(memory):
    return Cluster((Device("gpu", memory=memory), Device("cpu", "cpu")))


@pytest.mark.parametrize("never", [1e9, 1e18, 1e100])
def test_a_prohibitive_time_does_not_hide_a_plan_that_just_fits(never):
    """Four nodes need the GPU, and the fifth fills it exactly: 5 there, and 3 for the last."""
    for seed in range(3):
        rng = random.Random(seed)
        nodes = [
            {"name": str(v), "time": {"gpu": 1e-3, "cpu": cpu}, "memory": rng.randint(50, 99)}
            for v, cpu in enumerate([never] * 4 + [4e-3, 3e-3])
        ]
        cluster = gpu_and_cpu(sum(node["memory"] for node in nodes[:5]))
        result = shardplan.place(decode_problem({"nodes": nodes}, cluster), warm_start=False)
        assert (result.status, result.objective) == ("optimal", pytest.approx(8e-3))


@pytest.mark.parametrize(
    ("count", "figures", "message"),
    [
        (2, {"time": sys.float_info.max}, "null bars a device"),
        (8192, {"time": 1, "memory": 2**50}, "4,096 PiB"),
    ],
)
def test_figures_whose_sums_would_overflow_are_refused(count, figures, message):
    nodes = [{"name": str(v)} | figures for v in range(count)]
    with pytest.raises(InputError, match=message):
        decode_problem({"nodes": nodes}, gpu_and_cpu(2**50))


def test_local_search_copes_with_more_live_bytes_than_a_device_has():
    nodes = [{"name": name, "time": 1} for name in "abc"]
    tensors = [{"name": "t", "producer": "a", "readers": ["b"], "size": 8}]
    problem = decode_problem({"nodes": nodes, "tensors": tensors}, gpu_and_cpu(7))
    assert shardplan.place(problem, method="local-search").objective == 3
