"""Against what JAX, XLA and pathways-utils recorded."""

import json
import statistics

import pytest

import shardplan
from shardplan.api.reshard_call import reshard
from shardplan.formats.shardings import as_layout, encode_layout
from shardplan.heuristics.reshard.pathways import NoIntermediateShardingError, pathways_intermediate
from shardplan.model.reshard.bounds import byte_floor
from tests.reshard.cases import checker, load_cases


def test_tiles_equal_jax_index_maps(shared):
    sides = [
        (case, end)
        for case in load_cases(shared, "xla") + load_cases(shared, "reported")
        for end in ("source", "target")
        if f"{end}_indices" in case
    ]
    assert len(sides) >= 156
    for case, end in sides:
        tiles = as_layout(case[end]).tiles(case["shape"])
        assert json.loads(json.dumps(dict(tiles))) == case[f"{end}_indices"]


def test_the_pathways_rule_gives_every_recorded_outcome(shared):
    cases = load_cases(shared, "intermediate")
    assert len(cases) == 150
    for case in cases:
        ends = as_layout(case["source"]), as_layout(case["target"])
        if case["outcome"] == "intermediate":
            found = json.dumps(encode_layout(pathways_intermediate(*ends)))
            assert found == json.dumps(case["intermediate"])
        else:
            with pytest.raises(NoIntermediateShardingError) as refusal:
                pathways_intermediate(*ends)
            assert refusal.value.outcome == case["outcome"]


def test_the_pathways_baseline_has_a_plan_unless_the_original_crashes(shared):
    for case in load_cases(shared, "intermediate"):
        result = reshard(case, method="pathways")
        assert (result.plan is None) == (case["outcome"] == "crash"), case["id"]


def test_collectives_stay_near_the_floor_and_never_above_xla(shared, tmp_path):
    ratios, score = [], checker(shared)
    for case in load_cases(shared, "xla")[::8]:
        memory = 2 * max(case["source_tile_bytes"], case["target_tile_bytes"])
        result = reshard(case, memory=memory, objective="bytes", collectives_only=True)
        shardplan.export(result, "transfers", tmp_path / "transfers.json")
        replay = score(case, json.loads((tmp_path / "transfers.json").read_text()))
        assert replay["collectives_only"] and replay["peak_bytes"] <= memory
        assert replay["received_bytes"] == result.objective <= case["xla_received_bytes"]
        assert byte_floor(result.problem) == case["floor_bytes"]
        ratios += [result.objective / case["floor_bytes"]] if case["floor_bytes"] else []
    assert statistics.geometric_mean(ratios) <= 1.2
