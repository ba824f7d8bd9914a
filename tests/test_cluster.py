import pytest

from shardplan import InputError, Link, load_cluster
from shardplan.formats.cluster import decode_cluster, encode_cluster
from shardplan.formats.quantities import parse_bytes, parse_rate, parse_seconds
from tests.conftest import EXAMPLES


def test_presets():
    cluster = load_cluster("2x2xH100 + cpu", memory="1GiB", headroom="25%")
    assert cluster.names == ("h100:0", "h100:1", "h100:2", "h100:3", "cpu")
    assert [device.capacity for device in cluster.devices] == [3 * 2**28] * 4 + [None]
    assert [cluster.link(0, other).bandwidth for other in (1, 2, 4)] == [450e9, 50e9, 63e9]


def test_file_and_round_trip():
    cluster = load_cluster(EXAMPLES / "cluster.toml")
    assert cluster.link(2, 0) == Link(12e9, 10e-6)
    assert cluster.link(0, 1) == Link(12.5e9, 20e-6)
    assert cluster.devices[0].capacity == 950_000
    assert decode_cluster(encode_cluster(cluster)) == cluster


def test_quantities():
    assert [parse_bytes(t) for t in ("45MB", "16 gib", "1e3", 7, "1.1kB")] == [
        45e6,
        2**34,
        1000,
        7,
        1100,
    ]
    assert [parse_rate(t) for t in ("1GB/s", "8Gb/s", "8 Gbps", "1GBps")] == [1e9] * 4
    assert [parse_seconds(t) for t in ("5us", "5 \u00b5s", 5e-6)] == [5e-6] * 3


@pytest.mark.parametrize("text", ["1,5GB", "45M", "-1", "nan", "", True, "1e99"])
def test_ambiguous_size_is_refused(text):
    with pytest.raises(InputError):
        parse_bytes(text)


@pytest.mark.parametrize("device", [{"kind": "CPU"}, {"Kind": " Cpu "}, {"name": "CPU"}])
def test_a_cpu_in_any_letter_case(device):
    cluster = load_cluster(decode_cluster({"devices": [device]}), memory=1)
    assert (cluster.devices[0].is_cpu, cluster.devices[0].capacity) == (True, None)
