"""What nccl-tests and rccl-tests print: read for fitting, and written for our own sweeps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardplan.formats.files import read_text, reading
from shardplan.formats.quantities import parse_bytes
from shardplan.model.communication.collectives import Collective
from shardplan.model.communication.sweep import Sweep, Timing
from shardplan.model.errors import InputError

_ALIASES = {"sendrecv": "permute", "all_reduce_bias": "all_reduce", "alltoallv": "all_to_all"}

# NCCL's debug lines can land in the middle of a row, which then goes on in the next line.
_DEBUG = re.compile(r"(?<!\S)\S*?:\d+:\d+ \[\d+\] .*NCCL (?:INFO|WARN) .*")
_RANK_LABEL = re.compile(r"^\s*(?:\d+: |\[[\d,]+\](?:<std\w+>:)?)")  # From srun -l or mpirun.
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?\b")
_RANK = re.compile(r"\brank\s+(\d+)\s+(?:group\s+(\d+)\s+)?(?:pid\s+\d+\s+)?on\s+(\S+)\s+device")
_ROW_START = re.compile(r"\s*\d+\s+\d+\s+(?:[a-z]*(?:float|int|half|double|char)|b?fp?\d)\w*\b")
_TIMING = r"\s+(\d+\.?\d*(?:e\+\d+)?)\s+(\d+\.\d+)\s+(\d+\.\d+)\s+(\d+|n/a|[\d.]+e[+-]\d+)(?!\S)"
# Older versions print no operator or no root.
_ROW = re.compile(rf"\s*(\d+)\s+\d+\s+\w+(?:\s+[a-z]+)?(?:\s+-?\d+)?{_TIMING}(?:{_TIMING}.*|\s*)")


@dataclass
class Log:
    """One run of a test program. Older programs do not say which collective they ran.

    Attributes
    ----------
    hosts
        Host by rank, if the list of devices is there.
    samples
        Bytes and seconds: the lesser of a row's two times, since noise only adds.
    bus_factor
        busbw over algbw, if a row gives them precisely enough.
    """

    collective: Collective | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    samples: list[tuple[int, float]] = field(default_factory=list)
    bus_factor: float | None = None


def read_logs(path: Path) -> list[Log]:
    """Every run in a file, whatever else the job printed around them."""
    with reading(path):
        logs, program = [Log()], None
        for number, line in _lines(read_text(path)):
            try:
                named, rank = _PROGRAM.search(line), _RANK.search(line)
                if logs[-1].samples and (named or rank or "algbw" in line):
                    logs.append(Log())
                if named:
                    program = named[1]
                elif rank:
                    _add_rank(logs[-1], *rank.groups())
                elif _ROW_START.match(line):
                    if program:
                        logs[-1].collective = Collective(_ALIASES.get(program, program))
                    program = None
                    _add_row(logs[-1], line)
            except InputError as error:
                raise InputError(f"line {number}: {error}") from error
        if not logs[0].samples:
            raise InputError("found no rows of nccl-tests output (size, count, type, ..., time)")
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


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines in lower case, without the launcher's labels and NCCL's debug output."""
    pending = ""
    for number, line in enumerate(text.splitlines(), start=1):
        text, interrupted = _DEBUG.subn("", _RANK_LABEL.sub("", line[:1000]))
        pending += text.lower()
        if not interrupted:
            yield number, pending
            pending = ""


def _add_rank(log: Log, rank: str, group: str | None, host: str) -> None:
    if int(group or 0):
        raise InputError("the ranks are split into groups; measure one group at a time")
    log.hosts[int(rank)] = host


def _add_row(log: Log, line: str) -> None:
    if not (row := _ROW.fullmatch(line)):
        raise InputError(f"expected time, algbw, busbw and #wrong in {' '.join(line.split())!r}")
    size, cells = parse_bytes(row[1]), [cell for cell in row.groups()[1:] if cell]
    if any(wrong.isdigit() and int(wrong) for wrong in cells[3::4]):
        raise InputError("the run gave wrong results, so its times cannot be trusted")
    seconds = min(map(float, cells[::4])) / 1e6
    if not 0 < seconds < 1e6:
        raise InputError(f"{seconds} s is not the time of a collective")
    if size:  # A size too small to split among the ranks is printed as 0.
        log.samples.append((size, seconds))
    if float(cells[1]) >= 1:
        log.bus_factor = float(cells[2]) / float(cells[1])
