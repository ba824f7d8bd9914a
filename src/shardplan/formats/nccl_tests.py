"""What nccl-tests and rccl-tests print: read for fitting, and written for our own sweeps.

A row is printed in three pieces: its size, and a timing each for out of place and in place.
Launchers put labels before the pieces, and NCCL prints between them. So the pieces are searched
for, whatever stands around them, and `nccl_rows` then checks that they belong together.
"""

import re
from pathlib import Path

from shardplan.formats import nccl_rows
from shardplan.formats.files import read_text, reading
from shardplan.formats.nccl_rows import Log, Row, Run, checked, collective_named
from shardplan.formats.quantities import parse_bytes
from shardplan.formats.rccl_records import has_records, read_records
from shardplan.model.communication.collectives import Collective
from shardplan.model.communication.sweep import Sweep, Timing
from shardplan.model.errors import InputError, located

_MAX_LINE = 1000
_DEBUG = re.compile(r"nccl (?:info|warn) .*")
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?\b")
_RANK = re.compile(r"\brank\s+(\d+)\s+(?:group\s+(\d+)\s+)?(?:pid\s+\d+\s+)?on\s+(\S+)\s+device")
_VERDICT = re.compile(r"out of bounds values\s*:\s*\d+ (ok|failed)")
_NUMBER_START = r"(?<![\w.,+-])"
_SIZE = re.compile(
    rf"{_NUMBER_START}(?P<size>\d+)\s+(?P<count>\d+)\s+"
    r"(?:(?:b?float|u?int|b?fp?(?=\d))(?:\d\w*)?|half|double|char)\b"
)
# Other output may run into #wrong, so a 0 ends it. Older programs print the largest error there.
_TIMING = re.compile(
    rf"{_NUMBER_START}(\d+\.?\d*(?:e\+\d+)?)\s+(\d+\.\d+)\s+(\d+\.\d+)\s+"
    r"(n/a|\d(?:\.\d+)?e[+-]\d\d|0(?!\.\d)|[1-9]\d*(?![\d.]))"
)


def read_logs(path: Path, collective: Collective | None = None) -> list[Log]:
    """Returns every run in a file. `collective` stands for that of runs that name none."""
    with reading(path):
        text = read_text(path)
        runs = read_records(text) if has_records(text) else _read_table(text)
        logs = [checked(run, collective) for run in runs if run.rows]
        if not any(log.samples for log in logs):
            raise InputError(
                "found no rows of nccl-tests output (size, count, type, ..., time, algbw, busbw, "
                "#wrong), nor records as rccl-tests writes them with -x"
            )
    return [log for log in logs if log.samples]


def format_log(sweep: Sweep) -> str:
    """The sweep in nccl-tests' columns, with the algorithm added as the last one."""
    program = "sendrecv" if sweep.collective is Collective.PERMUTE else sweep.collective
    columns = "{:>12} {:>12} {:>13} {:>9} {:>4}" + " {:>10} {:>7} {:>7} {:>6}" * 2 + "  {}"
    names, units = ("time", "algbw", "busbw", "#wrong"), ("(us)", "(GB/s)", "(GB/s)", "")
    lines = [
        f"# Collective test starting: {program}{'_bias' if sweep.bias else ''}_perf",
        "# Times are " + ("predicted by the cost model" if sweep.predicted else "measured"),
        *(f"#  Rank {rank:2} on {host} device {rank}" for rank, host in enumerate(sweep.hosts)),
        f"#{'out-of-place':>78}{'in-place':>32}",
        "#" + columns.format("size", "count", "type", "redop", "root", *names * 2, "algorithm")[1:],
        "#" + columns.format("(B)", "(elements)", "", "", "", *units * 2, "")[1:].rstrip(),
    ]
    for row in sweep.rows:
        terms = sweep.dtype, sweep.op or "none", -1 if sweep.root is None else sweep.root
        timings = *_cells(row.out_of_place), *_cells(row.in_place)
        lines.append(columns.format(row.size, row.count, *terms, *timings, row.algorithm))
    lines.append(f"# Out of bounds values : {sweep.wrong} {'FAILED' if sweep.wrong else 'OK'}")
    return "\n".join(lines) + "\n"


def _cells(timing: Timing) -> tuple[str, ...]:
    figures = timing.seconds * 1e6, timing.algbw / 1e9, timing.busbw / 1e9
    return *(f"{figure:.2f}" for figure in figures), str(timing.wrong)


def _read_table(text: str) -> list[Run]:
    runs = [Run()]
    hosts: dict[int, str] = {}
    for number, printed in enumerate(text.splitlines(), start=1):
        line = _DEBUG.sub("", printed[:_MAX_LINE].lower())
        program, rank, size = _PROGRAM.search(line), _RANK.search(line), _SIZE.search(line)
        if runs[-1].rows and (program or rank or "algbw" in line):
            runs.append(Run())
            hosts = {}
        run, place = runs[-1], f"line {number}"
        with located(place):
            if program:
                run.collective = collective_named(program[1])
            elif rank:
                _add_rank(hosts, *rank.groups())
            elif "algbw" in line and "cputime" in line:
                raise InputError(nccl_rows.LAUNCH_TIMES)
            elif verdict := _VERDICT.search(line):
                run.is_complete = True
                if verdict[1] == "failed":
                    raise InputError(nccl_rows.WRONG_RESULTS)
            elif size:
                starts_file = number == 1 and size.start() == 0
                if starts_file and not _fits_count(int(size["size"]), int(size["count"])):
                    continue
                if hosts and not run.rows:
                    run.num_ranks, run.num_hosts = _ranks_and_hosts(hosts)
                run.rows.append(Row(place, parse_bytes(size["size"]), starts_file=starts_file))
                run.is_complete = False
                _add_timings(run.rows[-1], line[size.end() :])
            elif run.rows and not run.is_complete:
                _add_timings(run.rows[-1], line)
    return runs


def _add_rank(hosts: dict[int, str], rank: str, group: str | None, host: str) -> None:
    if int(group or 0):
        raise InputError("the ranks are split into groups; measure one group at a time")
    if int(rank) in hosts:  # The run before ended without a row.
        hosts.clear()
    hosts[int(rank)] = host


def _ranks_and_hosts(hosts: dict[int, str]) -> tuple[int, int]:
    if max(hosts) >= len(hosts):
        missing = min(set(range(len(hosts))) - hosts.keys())
        raise InputError(
            f"rank {missing} is missing from the list of ranks above; keep that list whole, "
            "or remove it if all of the cluster's accelerators ran"
        )
    return len(hosts), len(set(hosts.values()))


def _fits_count(size: int, count: int) -> bool:
    """Tells a size that has lost digits even where it is too small to have an algbw."""
    return size >= count and size % max(count, 1) == 0


def _add_timings(row: Row, text: str) -> None:
    for time, algbw, busbw, wrong in _TIMING.findall(text)[: 2 - len(row.timings)]:
        is_wrong = wrong != "n/a" and float(wrong) >= 1
        figures = float(time), float(algbw), float(busbw)
        row.timings.append(nccl_rows.Timing(*figures, is_wrong, in_place=bool(row.timings)))
