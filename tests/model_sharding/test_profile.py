"""Sharding with the times that a profile measured."""

import json

import pytest

import shardplan
from tests.conftest import EXAMPLES, STORED

MLP = STORED / "mlp.onnx"


def write_profile(path, model, microseconds, provider="CUDAExecutionProvider"):
    tasks = shardplan.shard(model, cluster="2xh100", method="replicated").problem.flow.tasks
    events = [
        {
            "cat": "Node",
            "name": f"{task.operator.name}_kernel_time",
            "dur": microseconds,
            "args": {"op_name": task.operator.op_type, "provider": provider},
        }
        for task in tasks
    ]
    path.write_text(json.dumps(events))
    return len(events)


def test_a_whole_operator_takes_its_measured_time_as_in_a_placement(tmp_path):
    count = write_profile(profile := tmp_path / "profile.json", MLP, 1000)
    whole = shardplan.shard(MLP, cluster="2xh100", method="replicated", profile=profile)
    placed = shardplan.place(MLP, cluster="h100", profile=profile)
    assert whole.objective == pytest.approx(count * 1e-3) == placed.objective


def test_tiles_take_a_share_of_it_and_the_plan_file_keeps_the_times(tmp_path, cli):
    count = write_profile(profile := tmp_path / "profile.json", MLP, 1e6)
    found = cli("shard", MLP, "--cluster=2xh100", "--profile", profile, "-o", "plan.json", "--json")
    assert count / 2 < found["objective"] < count
    profile.unlink()
    stored = shardplan.load("plan.json")
    assert (stored.objective, stored.status) == (found["objective"], "optimal")
    assert list(stored.problem.flow.measured["gpu"].values()) == [1] * count


def test_times_of_another_kind_of_device_are_not_used(tmp_path):
    write_profile(profile := tmp_path / "profile.json", MLP, 1000, "CPUExecutionProvider")
    result = shardplan.shard(MLP, cluster="2xh100", profile=profile)
    assert result.objective == shardplan.shard(MLP, cluster="2xh100").objective
    assert "the profile's cpu times are unused: no device is of that kind" in result.notes


def test_a_profile_needs_its_model(tmp_path, cli):
    write_profile(tmp_path / "profile.json", MLP, 1000)
    for given, cause in [
        ([EXAMPLES / "tiny_llama.onnx", "--cluster=2xh100"], "no event in the profile belongs"),
        ([EXAMPLES / "sharding.json"], "apply only to ONNX models"),
    ]:
        assert cause in cli("shard", *given, "--profile=profile.json", status=2)
