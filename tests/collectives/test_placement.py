"""A placement runs with one rank for each device."""

import pytest

import shardplan
from tests.collectives.conftest import BACKENDS
from tests.conftest import TINY_LLAMA


@pytest.mark.parametrize("backend", BACKENDS)
def test_placement_runs(cli, backend):
    result = shardplan.place(TINY_LLAMA, cluster="2xt4+cpu", memory="500kB", method="greedy")
    assert len(set(result.plan)) == 3
    shardplan.save(result, "plan.json")
    report = cli("run", "plan.json", "--backend", backend, "--json")
    assert report["matches"] and report["collectives"]["send"] >= 2
