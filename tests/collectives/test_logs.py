"""Logs as launchers, crashes and other versions of the tests leave them."""

import json
import re
from functools import partial

import pytest

from shardplan import InputError
from shardplan.api.collectives import fit
from shardplan.formats.nccl_tests import read_logs

MICROSECONDS = {128: (11, 10), 2**16: (21, 23), 2**22: (66, 64), 2**28: (2210, 2290)}
BEST = {size: min(times) for size, times in MICROSECONDS.items()}
OUT_OF_PLACE = {size: times[0] for size, times in MICROSECONDS.items()}
FOOTER = "# Out of bounds values : 0 OK\n"


def pieces(program="all_reduce", bus_factor=1.5, unit=1, extra=""):
    """What a test on four ranks writes, one write at a time."""
    yield f"# Collective test starting: {program}_perf\n"
    yield from (f"#  Rank {rank} Pid 7 on elm device {rank} GPU\n" for rank in range(4))
    yield "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
    for size, times in MICROSECONDS.items():
        yield f"{size:12} {size // 4:12}   float   sum   -1"
        for time in times:
            algbw = size / time / 1e3
            yield f"  {time / unit:8.3f} {algbw:7.2f} {algbw * bus_factor:7.2f}   0{extra}"
        yield "\n"
    yield FOOTER


def log(**options):
    return "".join(pieces(**options))


def records(**fields):
    job = fields or {"nodes": 1, "ranks": 4, "ranksPerNode": 4, "gpusPerRank": 1}
    return [
        {"name": "AllReduce", **job, "size": size, "inPlace": in_place, "time": time}
        | {"algBw": size / time / 1e3, "busBw": 1.5 * size / time / 1e3, "wrong": "0"}
        for size, times in MICROSECONDS.items()
        for in_place, time in enumerate(times)
    ]


def as_csv(separator=","):
    header = "collective ranks rankspernode gpusperrank size inplace time algbw busbw #wrong"
    rows = [header.split(), *(map(json.dumps, record.values()) for record in records())]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.fixture
def fitted(tmp_path):
    def run(text, cluster="4xa100", **options):
        (tmp_path / "run.log").write_text(text)
        (curve,) = fit(tmp_path / "run.log", cluster, **options).fits
        return curve

    return run


def microseconds(curve):
    return {size: round(t * 1e6) for size, t in zip(curve.sizes, curve.times, strict=True)}


@pytest.mark.parametrize("label", ["", "[0] ", "[1,0]<stdout>:", "0: ", "elm-2: ", "12:00:01.5 | "])
@pytest.mark.parametrize("host", [None, "elm", "3f2a9c", "10.0.0.7"])
def test_labels_and_debug_lines_between_the_pieces(fitted, label, host):
    debug = f"{label}{host}:7:7 [0] NCCL INFO 4 4 float 1.0 2.0 3.0 1\n" if host else ""
    text = "".join(label + piece + debug for piece in pieces())
    if label[:1].isdigit():  # Such launchers label whole lines.
        text = re.sub("(?m)^", label, "".join(p + debug.removeprefix(label) for p in pieces()))
    assert microseconds(fitted(text)) == BEST


@pytest.mark.parametrize(
    "text",
    [
        log(unit=1000),
        log(extra="   9.50   12.25   12.00   0.52"),
        json.dumps(records(), indent=1),
        "\n".join(map(json.dumps, records(gpus=4))),
        json.dumps(records(nodes=1, ranks=2, gpusPerRank=2)),
        as_csv(),
        as_csv(", "),
        "My run;;\n;;\n" + as_csv(";").upper().replace("\n", ";\r\n"),
    ],
    ids=range(8),
)
def test_other_units_columns_and_formats(fitted, text):
    curve = fitted(text)
    assert (curve.collective, curve.ranks, microseconds(curve)) == ("all_reduce", 4, BEST)


def test_records_that_count_one_node_take_the_fewest_hosts(fitted):
    assert fitted(as_csv(), "4x2xa100").hosts == 2


@pytest.mark.parametrize(
    ("program", "bus_factor", "name"),
    [("sendrecv", 1, "permute"), ("alltoall", 0.75, "all_to_all")],
)
def test_times_that_are_not_valid_in_place(fitted, program, bus_factor, name):
    text = log(program=program, bus_factor=bus_factor)
    for curve in fitted(text), fitted(text.partition("\n")[2], collective=program):
        assert (curve.collective, microseconds(curve)) == (name, OUT_OF_PLACE)


@pytest.mark.parametrize("text", [log(), as_csv(), json.dumps(records())], ids=range(3))
def test_a_file_cut_anywhere_gives_no_false_point(tmp_path, text):
    cuts = [text[:end] for end in range(len(text) - 200, len(text))]
    if FOOTER in text:
        cuts += [text[start:] for start in range(text.index("   128"), text.index("   4194304"))]
    for cut in cuts:
        (tmp_path / "cut.log").write_text(cut)
        (run,) = read_logs(tmp_path / "cut.log")
        assert len(run.samples) >= 2, cut
        assert all(round(time * 1e6) in MICROSECONDS[size] for size, time in run.samples), cut


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log().replace(" time", " cputime"), "line 6: with -C 1"),
        (log().replace("66.000", " 6.000"), "line 9: 4194304 bytes in a time of 6 do not give"),
        (log().replace("2290.000", "nan"), "line 10: expected time"),
        (log().replace("0 OK", "3 FAILED"), "line 11: the run gave wrong results"),
        (log(extra="").replace("   0\n", "   1e+06\n"), "line 7: the run gave wrong results"),
        (log(program="broadcast", bus_factor=1).split("\n", 3)[3], "rank 0 is missing"),
        (re.sub(r"Rank \d", "Rank 0", log()), "only one rank.*MPI=1"),
        (log(bus_factor=0).split("\n", 6)[6], "only one rank"),
        (as_csv().replace('"0"\n', '"5"\n'), "line 2: the run gave wrong results"),
        (as_csv().replace(",66,", ","), "line 6: expected 11 cells, not 10"),
        (json.dumps([r | {"time": 4.0} for r in records()]), "record 3: .*-C 1"),
        (json.dumps(records(ranks=4)), "record 1: gpus: this key is required"),
    ],
    ids=range(12),
)
def test_refusal_names_the_cause(fitted, text, message):
    with pytest.raises(InputError, match=f"run.log: .*{message}"):
        fitted(text)


def test_the_shared_logs(shared):
    folder = shared / "data/cases/logs"
    expected = json.loads((folder / "expected.json").read_text())
    for name, case in expected["logs"].items():
        collective = case["flags"][1] if case["flags"] else None
        run = partial(fit, folder / name, expected["cluster"], collective=collective)
        if "refusal" in case:
            with pytest.raises(InputError, match=f"(?i){re.escape(name)}: .*({case['refusal']})"):
                run()
            continue
        (curve,) = run().fits
        found = {"collective": curve.collective, "ranks": curve.ranks, "hosts": curve.hosts}
        times = {str(size): time for size, time in microseconds(curve).items()}
        assert found | {"microseconds": times} == case["fit"], name
