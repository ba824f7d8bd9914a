"""A GPU's profile gives the time of its kernels, not of their launches."""

import json

import pytest

import shardplan
from shardplan.formats.onnx.profile import read_profile


def node(name, start, *kernels, provider="CUDA", duration=10):
    """A node's event, and its kernels, which start long after it."""
    args = {"op_name": "Op", "provider": f"{provider}ExecutionProvider"}
    name += "_kernel_time"
    return [
        {"cat": "Node", "name": name, "ts": start, "dur": duration, "args": args},
        *(
            {"cat": "Kernel", "ts": start + 500, "dur": time, "args": {"parent_name": name}}
            for time in kernels
        ),
    ]


@pytest.fixture
def read(tmp_path):
    def run(*nodes):
        (tmp_path / "p.json").write_text(json.dumps([event for run in nodes for event in run]))
        profile = read_profile(tmp_path / "p.json")
        times = {
            name: round(record.seconds(*record.runs) * 1e6)
            for (name, _), record in profile.records.items()
        }
        return times, profile.notes

    return run


def test_kernels_are_summed_for_each_run(read):
    runs = node("a", 0, 900, 900), node("a", 20, 100, 30), node("a", 40, 110, 30)
    others = node("view", 60), node("host", 80, provider="CPU")
    assert read(*runs, *others) == ({"a": 135, "view": 0, "host": 10}, ())


def test_a_run_whose_kernels_were_lost_does_not_count(read):
    assert read(node("a", 0, 900), node("a", 20, 100), node("a", 40))[0] == {"a": 100}


def test_a_loop_is_charged_the_kernels_of_its_body(read):
    body = node("step", 5, 100), node("step", 20, 100)
    times, _ = read(*body, node("loop", 0, 3, duration=40), node("next", 40, 7))
    assert times == {"step": 100, "loop": 203, "next": 7}


def test_launch_times_come_with_a_note(read):
    times, (note,) = read(node("a", 0))
    assert times == {"a": 10} and "CUDA times are those of the launches" in note


def test_placement_with_a_cuda_profile(shared):
    folder = shared / "data/cases/faults"
    options = {"cluster": "t4", "profile": folder / "cuda_profile.json", "method": "greedy"}
    assert shardplan.place(folder / "mlp.onnx", **options).objective == pytest.approx(800e-6)
