"""How much of a model's plan rests on prices that are guesses."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from shardplan.model.operators.graph import Operator
from shardplan.model.operators.work_rules import fallback_types


def fallback_report(
    operators: Sequence[Operator], guessed_seconds: Iterable[float], all_seconds: float | None
) -> tuple[dict[str, Any], list[str]]:
    """The details and the notes for a result.

    `guessed_seconds` holds each operator's predicted time in the plan, or 0 if it was measured.
    `all_seconds` is the time of all operators, or None if there is no plan.
    """
    types = [fallback_types(operator) for operator in operators]
    listed = sorted(set().union(*types))
    share = None
    if all_seconds is not None:
        pairs = zip(guessed_seconds, types, strict=True)
        share = math.fsum(time for time, is_guessed in pairs if is_guessed) / (all_seconds or 1)
    details = {"fallback_operators": listed, "fallback_share": share}
    if not listed:
        return details, []
    count = sum(map(bool, types))
    extent = "" if share is None else f", {share:.1%} of the plan's predicted compute time"
    return details, [
        f"priced by a fallback, so their real time may be far longer: {', '.join(listed)} "
        f"({count} of {len(operators)} nodes{extent})"
    ]
