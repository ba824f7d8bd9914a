"""The rounds of a weight sync in the `transfers` format."""

from typing import Any

from shardplan.model.weight_sync.arrays import MAXIMA, SCALES
from shardplan.model.weight_sync.changes import AnyEntry, Bundle, Entry
from shardplan.model.weight_sync.evaluate import SyncPlan
from shardplan.model.weight_sync.patches import PADDING, SOURCE, TARGET, Patch
from shardplan.model.weight_sync.problem import SyncProblem
from shardplan.model.weight_sync.transfers import ArrayTransfer, rounds


def encode_rounds(
    problem: SyncProblem, schedule: SyncPlan, rank: int | None = None
) -> list[dict[str, Any]]:
    """The steps, for all ranks or one. What a device already has is a transfer to itself."""
    plain = all(isinstance(entry, Entry) for entry in problem.arrays)
    return [
        {
            "kind": "send",
            "starts": {
                entry.name if plain else target["name"]: target
                for entry in started
                for target in _targets(entry)
            },
            "transfers": list(map(_transfer, (*_kept(started, rank), *transfers))),
            "finishes": [name for entry in finished for name in entry.source_names],
        }
        for started, transfers, finished in rounds(problem, schedule, rank)
    ]


def _targets(entry: AnyEntry) -> list[dict[str, Any]]:
    targets: list[dict[str, Any]] = [
        {"name": name, "dtype": target.dtype}
        for name, target in zip(entry.target_names, entry.change.targets, strict=True)
    ]
    for number, output in enumerate(entry.change.outputs if isinstance(entry, Bundle) else ()):
        targets[number]["shape"] = output.shape
        targets[number]["zeros"] = [
            _landing(patch) | {"multiply": patch.factors}
            for patch in output.patches
            if patch.source == PADDING
        ]
        if scaling := entry.change.scalings.get(number):
            targets[scaling.target]["shape"] = output.scales.shape
            scales = entry.target_names[scaling.target]
            targets[number] |= {"cast": output.cast, "block": output.block, "scales": scales}
    return targets


def _transfer(transfer: ArrayTransfer) -> dict[str, Any]:
    entry, sender, receiver, piece, relayed = transfer
    target = entry.target_names[piece.target]
    document = {
        "array": target if piece.source in (SCALES, MAXIMA) else entry.source_names[piece.source],
        "from": sender,
        "to": receiver,
        "box": piece.box,
        "dtype": piece.dtype,
        "relayed": relayed,
        "target": target,
    }
    if piece.patches:
        document["multiply"] = piece.patches[0].factors
        document["lands"] = [_landing(p) | {"box": p.hull(SOURCE)} for p in piece.patches]
    if piece.source == MAXIMA:
        document["maxima"] = True
    return document


def _landing(patch: Patch) -> dict[str, Any]:
    loops = patch.in_source_order().loops
    return {
        "start": patch.starts[TARGET],
        "loops": [(turns, dims[TARGET], steps[TARGET]) for turns, dims, steps in loops],
    }


def _kept(started: list[AnyEntry], rank: int | None) -> list[ArrayTransfer]:
    return [
        ArrayTransfer(entry, device, device, piece, False)
        for entry in started
        for device, pieces in entry.change.kept.items()
        if rank in (None, device)
        for piece in pieces
    ]
