"""Many-array problems and their schedules as a plan file stores them, and their transfers."""

from collections.abc import Iterable
from typing import Any

from pydantic import NonNegativeInt

from shardplan.formats.cluster import ClusterSchema, build_cluster, encode_cluster
from shardplan.formats.schema import Schema, validate
from shardplan.formats.shardings import LayoutSchema, encode_layout
from shardplan.model.errors import InputError
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.problem import Change, Entry, Route, SyncProblem
from shardplan.model.weight_sync.transfers import ArrayTransfer, SyncRound


class _ChangeSchema(Schema):
    shape: list[int]
    dtype: str
    source: LayoutSchema
    target: LayoutSchema
    target_dtype: str


class _ProblemSchema(Schema):
    arrays: list[tuple[str, str, NonNegativeInt]]
    changes: list[_ChangeSchema]
    donate: bool
    preallocated: bool
    spare: NonNegativeInt | None
    cluster: ClusterSchema


class _ScheduleSchema(Schema):
    waves: list[int]
    routed_by: list[int]
    routings: list[list[tuple[int, int | None]]]


def encode_problem(problem: SyncProblem) -> dict[str, Any]:
    numbers: dict[Change, int] = {}
    return {
        "arrays": [
            [*names, numbers.setdefault(change, len(numbers))] for *names, change in problem.arrays
        ],
        "changes": [
            {
                "shape": list(change.shape),
                "dtype": change.dtype,
                "source": encode_layout(change.source),
                "target": encode_layout(change.target),
                "target_dtype": change.target_dtype,
            }
            for change in numbers
        ],
        "donate": problem.donate,
        "preallocated": problem.preallocated,
        "spare": problem.spare,
        "cluster": encode_cluster(problem.cluster),
    }


def decode_problem(document: Any) -> SyncProblem:
    stored = validate(_ProblemSchema, document)
    changes = [
        Change(tuple(c.shape), c.dtype, c.source.layout(), c.target.layout(), c.target_dtype)
        for c in stored.changes
    ]
    if any(number >= len(changes) for *_, number in stored.arrays):
        raise InputError(f"an array refers to a change beyond the {len(changes)} that are listed")
    arrays = tuple(Entry(name, new, changes[number]) for name, new, number in stored.arrays)
    return SyncProblem(
        arrays, build_cluster(stored.cluster), stored.donate, stored.preallocated, stored.spare
    )


def encode_schedule(schedule: SyncPlan) -> dict[str, Any]:
    return {
        "waves": list(schedule.waves),
        "routed_by": list(schedule.routed_by),
        "routings": [list(map(list, routing)) for routing in schedule.routings],
    }


def decode_schedule(document: Any) -> SyncPlan:
    stored = validate(_ScheduleSchema, document)
    routings = tuple(tuple(Route(*route) for route in routing) for routing in stored.routings)
    return SyncPlan(tuple(stored.routed_by), routings, tuple(stored.waves))


def encode_rounds(rounds: Iterable[SyncRound], rank: int | None = None) -> list[dict[str, Any]]:
    """The steps of the `transfers` format. What a device already has is a transfer to itself."""
    return [
        {
            "kind": "send",
            "starts": {entry.name: _target(entry) for entry in started},
            "transfers": [
                {
                    "array": entry.name,
                    "from": sender,
                    "to": receiver,
                    "box": box,
                    "dtype": entry.change.sent_dtype,
                    "relayed": relayed,
                }
                for entry, sender, receiver, box, relayed in (*_kept(started, rank), *transfers)
            ],
            "finishes": [entry.name for entry in finished],
        }
        for started, transfers, finished in rounds
    ]


def _target(entry: Entry) -> dict[str, str]:
    return {"name": entry.target_name, "dtype": entry.change.target_dtype}


def _kept(started: list[Entry], rank: int | None) -> list[ArrayTransfer]:
    return [
        ArrayTransfer(entry, device, device, box, False)
        for entry in started
        for device, box in entry.change.kept.items()
        if rank in (None, device)
    ]
