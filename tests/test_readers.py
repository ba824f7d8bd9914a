"""Whatever is done to one value of a good file, the answer is a result or one of our errors."""

import json
import math
import shutil
import tomllib
from contextlib import suppress

import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shardplan
from tests.conftest import EXAMPLES, STORED

REMOVED = object()
JUNK = [REMOVED, math.nan, math.inf, -1, 0, 0.5, 1e300, 10**30, True, "", "x", "1GB", [], [[]], {}]
seeded = settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def spoiled(data, document, junk):
    """A copy with one value replaced or removed, or with one list item repeated."""
    if not isinstance(document, dict | list) or not document or data.draw(st.integers(0, 7)) == 7:
        return data.draw(st.sampled_from(junk))
    copy = document.copy()
    key = data.draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if isinstance(copy, list) and data.draw(st.integers(0, 7)) == 7:
        return [*copy, copy[key]]
    copy[key] = spoiled(data, copy[key], junk)
    if copy[key] is REMOVED:
        del copy[key]
    return copy


def write_spoiled(data, source, target):
    is_toml = source.suffix == ".toml"
    document = (tomllib if is_toml else json).loads(source.read_text())
    document = spoiled(data, document, JUNK if is_toml else [*JUNK, None])
    document = document if isinstance(document, dict) else {}
    target.write_text((tomli_w if is_toml else json).dumps(document))
    return target


def assert_sound(result):
    assert result.plan is None or 0 <= result.bound <= result.objective < math.inf
    assert result.plan is None or shardplan.check(result).feasible


@pytest.mark.parametrize("name", ["problem.json", "benchmark.json"])
@seeded
@given(data=st.data())
def test_placement_inputs(name, tmp_path, data):
    path = write_spoiled(data, EXAMPLES / name, tmp_path / name)
    with suppress(shardplan.InputError):
        assert_sound(
            shardplan.place(path, method=data.draw(st.sampled_from(["greedy", "dp", "heft"])))
        )


@seeded
@given(data=st.data())
def test_cluster_files(tmp_path, data):
    path = write_spoiled(data, EXAMPLES / "cluster.toml", tmp_path / "cluster.toml")
    with suppress(shardplan.InputError):
        assert_sound(shardplan.place(EXAMPLES / "problem.json", cluster=path, method="greedy"))


@pytest.mark.parametrize("stored", sorted(STORED.glob("*.plan.json")), ids=lambda path: path.name)
@seeded
@given(data=st.data())
def test_plan_files(stored, tmp_path, data):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    path = write_spoiled(data, stored, tmp_path / stored.name)
    with suppress(shardplan.ShardplanError):
        result = shardplan.load(path)
        if result.status is shardplan.Status.OPTIMAL:
            assert shardplan.check(result).cost == pytest.approx(shardplan.load(stored).objective)
