"""The rows of an nccl-tests run, checked against themselves.

A row gives a size, a time and their quotient, algbw. That shows the unit of the times, and it
exposes a number that has lost digits and a column that holds something else.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardplan.model.communication.collectives import Collective
from shardplan.model.errors import InputError, located

_ALIASES = {"sendrecv": "permute", "allreducebias": "all_reduce", "alltoallv": "all_to_all"}
_NEVER_IN_PLACE = (Collective.PERMUTE, Collective.ALL_TO_ALL)
"""nccl-tests times these in place too, which is no valid use, and does not check the result."""

_SECONDS_PER_UNIT = (1e-6, 1e-3, 1.0, 1e-9)  # In a tie, the first wins.
_ALGBW_ROUNDING = 0.005
_TIME_ROUNDING_FACTOR = 1.15  # As in 0.004 ms.
_LOST_DIGIT_FACTOR = 1.9  # Without its first digit, a number is less than half of what it was.

WRONG_RESULTS = "the run gave wrong results, so its times cannot be trusted"
LAUNCH_TIMES = "with -C 1 the times are cputime, those of the launches; run the test without it"
ONE_RANK = (
    "the run has only one rank, so nothing was sent; a test that was built without MPI=1 runs "
    "as separate programs under mpirun, each as rank 0"
)


class Timing(NamedTuple):
    """One time as it was printed, with its bandwidths in GB/s."""

    time: float
    algbw: float
    busbw: float
    is_wrong: bool
    in_place: bool


@dataclass
class Row:
    """The timings of one size.

    Attributes
    ----------
    place
        For messages, as in "line 12".
    starts_file
        Whether the size is the very first thing in the file, which may then have been cut there.
    """

    place: str
    size: int
    timings: list[Timing] = field(default_factory=list)
    starts_file: bool = False


@dataclass
class Run:
    """One run of a test program as its file gives it. What the file does not say is None.

    Attributes
    ----------
    is_complete
        Whether the program reached its end, so that the last row must be whole.
    """

    collective: Collective | None = None
    num_ranks: int | None = None
    num_hosts: int | None = None
    rows: list[Row] = field(default_factory=list)
    is_complete: bool = False


@dataclass(frozen=True)
class Log:
    """What a run measured.

    Attributes
    ----------
    samples
        Bytes and seconds: the lesser of a row's valid times, since noise only adds.
    bus_factor
        busbw over algbw, if a row gives them precisely enough.
    """

    collective: Collective | None
    num_ranks: int | None
    num_hosts: int | None
    samples: list[tuple[int, float]]
    bus_factor: float | None


def collective_named(name: str) -> Collective:
    """Returns the collective for our name or for nccl-tests', such as "sendrecv_perf"."""
    name = name.strip().lower().removesuffix("_perf")
    return Collective(_ALIASES.get(name.replace("_", ""), name))


def checked(run: Run, default: Collective | None) -> Log:
    """Returns the run's samples, without a first or last row that was cut.

    Any other fault is an `InputError`. `default` is the collective if the run names none.
    """
    collective = run.collective or default
    unit = _time_unit(run.rows)
    sound = [[t for t in row.timings if _agrees(row, t, unit)] for row in run.rows]
    expected = max(1, *map(len, sound))
    samples, bus_factor = [], None
    for row, timings in zip(run.rows, sound, strict=True):
        with located(row.place):
            if any(timing.is_wrong for timing in row.timings):
                raise InputError(WRONG_RESULTS)
            if len(timings) < expected:
                if row.starts_file or (row is run.rows[-1] and not run.is_complete):
                    continue
                raise InputError(_fault(row, unit))
        valid = [t for t in timings if not (t.in_place and collective in _NEVER_IN_PLACE)]
        if row.size and valid:  # A size too small to split among the ranks is printed as 0.
            samples.append((row.size, min(timing.time for timing in valid) * unit))
        if timings[0].algbw >= 1:
            bus_factor = timings[0].busbw / timings[0].algbw
    if run.num_ranks == 1 or bus_factor == 0:
        raise InputError(ONE_RANK)
    return Log(collective, run.num_ranks, run.num_hosts, samples, bus_factor)


def _time_unit(rows: list[Row]) -> float:
    """The seconds per printed unit under which the most timings give their algbw."""
    return max(
        _SECONDS_PER_UNIT,
        key=lambda unit: sum(
            _agrees(row, timing, unit, _TIME_ROUNDING_FACTOR)
            for row in rows
            for timing in row.timings
        ),
    )


def _agrees(row: Row, timing: Timing, unit: float, factor: float = _LOST_DIGIT_FACTOR) -> bool:
    """Whether size over time is algbw, within a factor. An algbw of 0.00 tells nothing."""
    seconds = timing.time * unit
    if not 0 < seconds < 1e6:
        return False
    least, most = timing.algbw - _ALGBW_ROUNDING, timing.algbw + _ALGBW_ROUNDING
    return not timing.algbw or least / factor <= row.size / seconds / 1e9 <= most * factor


def _fault(row: Row, unit: float) -> str:
    odd = [timing for timing in row.timings if not _agrees(row, timing, unit)]
    if not odd:
        return "expected time, algbw, busbw and #wrong, as in '30.25 34.66 51.99 0', in each half"
    return (
        f"{row.size} bytes in a time of {odd[0].time:g} do not give an algbw of {odd[0].algbw:g} "
        f"GB/s: a number is damaged, or else {LAUNCH_TIMES}"
    )
