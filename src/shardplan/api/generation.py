"""A decoder's figures under the plan and under each baseline."""

from collections.abc import Mapping
from typing import Any

from shardplan.api.kinds import Table
from shardplan.api.onnx_placement import PlacementResult
from shardplan.api.shape_sets import ShapeSet
from shardplan.formats.onnx.decoder import Decoder, Role
from shardplan.model.placement.generation import DECODE, PREFILL, run_time, spare_tokens
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.units import format_seconds


def generation_details(
    result: PlacementResult,
    longer: PlacementProblem,
    decoder: Decoder,
    prefill: ShapeSet,
    context: int,
) -> dict[str, Any]:
    """`longer` is the result's problem with one more token of context."""
    problem, batch = result.problem, decoder.size(Role.BATCH, prefill.dims) or 1

    def figures(placement: Placement) -> dict[str, Any]:
        spare, step = spare_tokens(problem, longer, placement), run_time(problem, DECODE, placement)
        return {
            "time_to_first_token": run_time(problem, PREFILL, placement),
            "tokens_per_second": batch / step if step else None,
            "longest_context": None if spare is None else context + spare,
        }

    return {
        "context": context,
        "prompt": decoder.lengths(prefill.dims)[0],
        "model_context": decoder.max_context,
        **(figures(result.plan) if result.plan else {}),
        "baselines": {name: figures(plan) for name, plan in result.baseline_plans.items()},
    }


def generation_tables(result: PlacementResult) -> list[Table]:
    details = result.details
    if "time_to_first_token" not in details:
        return []
    limit = f" (the model allows {details['model_context']:,})" if details["model_context"] else ""
    columns = (
        "predicted",
        f"first token after {details['prompt']:,}",
        f"tokens/s at {details['context']:,}",
        f"longest context{limit}",
    )
    rows = [("this plan", *_cells(details))]
    rows += [(name, *_cells(figures)) for name, figures in details["baselines"].items()]
    return [Table("Generation", columns, rows)]


def _cells(figures: Mapping[str, Any]) -> tuple[str, str, str]:
    rate, longest = figures["tokens_per_second"], figures["longest_context"]
    return (
        format_seconds(figures["time_to_first_token"]),
        "-" if rate is None else f"{rate:,.1f}",
        "unlimited" if longest is None else f"{longest:,}",
    )
