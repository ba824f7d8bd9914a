"""A decoder's figures under the plan and under each baseline."""

from typing import Any

from shardplan.formats.onnx.decoder import Decoder, Role
from shardplan.model.placement.generation import DECODE, PREFILL, run_time, spare_tokens
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.planners.placement.inputs import PlacementResult
from shardplan.planners.placement.onnx.shape_sets import ShapeSet


def generation_details(
    result: PlacementResult,
    longer: PlacementProblem | None,
    decoder: Decoder,
    prefill: ShapeSet,
    context: int,
) -> dict[str, Any]:
    """`longer` is the result's problem with one more token of context, if the model allows it."""
    problem, batch = result.problem, decoder.size(Role.BATCH, prefill.dims) or 1

    def figures(placement: Placement) -> dict[str, Any]:
        spare = spare_tokens(problem, longer, placement) if longer else 0
        step = run_time(problem, DECODE, placement)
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
