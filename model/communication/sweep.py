"""One collective timed at many sizes, as nccl-tests does it."""

from dataclasses import dataclass

from shardplan.model.communication.collectives import Collective


@dataclass(frozen=True)
class Timing:
    """One call's seconds, and its wrong elements over all ranks. Rates are bytes per second."""

    seconds: float
    algbw: float
    busbw: float
    wrong: int


@dataclass(frozen=True)
class SweepRow:
    """`size` is the largest buffer's bytes, and `count` the elements of one rank's share."""

    size: int
    count: int
    algorithm: str
    out_of_place: Timing
    in_place: Timing


@dataclass(frozen=True)
class Sweep:
    """The outcome of a sweep.

    Attributes
    ----------
    hosts
        The host of each rank.
    op, root
        None where the collective has none.
    predicted
        Whether the times come from the cost model, not from a clock.
    """

    collective: Collective
    hosts: tuple[str, ...]
    dtype: str
    op: str | None
    root: int | None
    bias: bool
    predicted: bool
    rows: tuple[SweepRow, ...]

    @property
    def wrong(self) -> int:
        return sum(row.out_of_place.wrong + row.in_place.wrong for row in self.rows)
