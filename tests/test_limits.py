"""Input beyond the stated limits is refused before it takes much memory."""

import gzip
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from shardplan import InputError, load_cluster
from shardplan.formats import files
from shardplan.formats.arrays import read_arrays
from shardplan.formats.cluster import decode_cluster
from tests.conftest import EXAMPLES


@pytest.mark.parametrize(
    "presets",
    ["99999999xh100", "9" * 20 + "xh100", "99999x99999xh100", "9000x1xt4+" * 999 + "cpu"],
    ids=lambda presets: presets[:20],
)
def test_too_many_devices(presets):
    with pytest.raises(InputError, match="1 to 16,384 devices"):
        load_cluster(presets)


@pytest.mark.parametrize(
    ("command", "input", "limit"),
    [
        ("place", "problem.json", "256 devices"),
        ("reshard", "reshard.json", "2,048 devices"),
        ("reshard", "reshard_model.json", "2,048 devices"),
        ("shard", "tiny_llama.onnx", "1,024 devices"),
    ],
)
def test_too_many_devices_for_a_planner(cli, command, input, limit):
    assert limit in cli(command, EXAMPLES / input, "--cluster", "2049xh100", status=2)


def test_too_many_links():
    links = [{"between": [f"t4:{number}" for number in range(16_384)]}]
    with pytest.raises(InputError, match="1,048,576 pairs"):
        decode_cluster({"devices": [{"preset": "t4", "count": 16_384}], "links": links})


def test_a_file_that_unpacks_too_large_is_never_held(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**24)
    (tmp_path / "fits.gz").write_bytes(gzip.compress(b" " * 2**24))
    (tmp_path / "large.gz").write_bytes(gzip.compress(b" " * (2**24 + 1)))
    assert len(files.read_bytes(tmp_path / "fits.gz")) == 2**24
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="larger than the limit"):
            files.read_bytes(tmp_path / "large.gz")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 10**5 + "]" * 10**5, "nested too deeply"),
        ("9" * 10**5, "a number has too many digits"),
    ],
    ids=["nesting", "digits"],
)
def test_values_that_parsers_give_up_on(cli, tmp_path, value, message):
    (tmp_path / "a.json").write_text(value)
    (tmp_path / "a.toml").write_text(f"devices = {value}")
    for command in ("place", "reshard", "shard", "check"):
        assert f"a.json: {message}" in cli(command, "a.json", status=2)
    assert f"a.toml: {message}" in cli("batch", "a.toml", "-o", "out", status=2)
    assert f"a.toml: {message}" in cli("collective", "--cluster", "a.toml", status=2)


def test_arrays_that_unpack_beyond_the_free_memory(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "in.npz", x=np.zeros(10**6, np.int8))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**5))
    with pytest.raises(InputError, match=r"in\.npz: this takes about 1 MB of memory"):
        read_arrays(tmp_path / "in.npz")
