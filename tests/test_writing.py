"""A write that fails leaves what was there before."""

import errno
import os

import pytest

import shardplan
from tests.conftest import EXAMPLES, TINY_LLAMA


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def plans():
    return [
        shardplan.place(TINY_LLAMA, cluster="t4+cpu", memory=memory, method="greedy")
        for memory in ("1MB", "2MB")
    ]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), shardplan.ShardplanError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize("format", ["plan", "onnx", "ort", "problem"])
def test_earlier_files_stay_whole(plans, tmp_path, monkeypatch, format, fault, raised):
    def write(result):
        if format == "plan":
            return shardplan.save(result, tmp_path / "out")
        return shardplan.export(result, format, tmp_path / "out.onnx")

    def fail(descriptor):
        raise fault

    write(plans[0])
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(os, "fsync", fail)
        write(plans[1])
    assert contents(tmp_path) == before
    write(plans[1])
    assert contents(tmp_path) != before


def test_the_figures_are_printed_even_if_the_plan_cannot_be_saved(cli, tmp_path):
    (tmp_path / "file").touch()
    output = cli("place", EXAMPLES / "problem.json", "-o", "file/plan.json", status=1)
    assert "optimal" in output
    assert "cannot write" in output
