"""The prices in a sharded model's plan file, which keep its figures when the cost model changes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt

from shardplan.formats.plan import PlanSchema
from shardplan.formats.schema import Schema, validate
from shardplan.model.model_sharding.bounds import lower_bound
from shardplan.model.model_sharding.dataflow import STEPS_PER_TASK
from shardplan.model.model_sharding.evaluate import evaluate, forecast
from shardplan.model.model_sharding.problem import (
    Forecast,
    ModelShardingPlan,
    ModelShardingProblem,
    Priced,
)
from shardplan.model.units import format_bytes, format_seconds


class PricesSchema(Schema):
    seconds: NonNegativeFloat
    peak_memory: NonNegativeInt
    weights: NonNegativeInt = 0
    operators: dict[str, tuple[NonNegativeFloat, NonNegativeFloat, int, int, int]] | None = None


def encode_prices(problem: ModelShardingProblem, plan: ModelShardingPlan) -> dict[str, Any] | None:
    """The totals, and for each operator its compute and collective seconds and its steps' bytes."""
    verdict = evaluate(problem, plan)
    if not math.isfinite(verdict.cost):
        return None
    totals = {"seconds": verdict.cost, "peak_memory": max(verdict.memory.values())}
    if problem.priced and problem.priced.plan == plan and not problem.priced.forecast:
        return totals
    predicted = forecast(problem, plan)
    steps = predicted.memory.reshape(-1, STEPS_PER_TASK).tolist()
    rows = zip(problem.flow.tasks, predicted.compute, predicted.communication, steps, strict=False)
    operators = {task.operator.name: [compute, sent, *held] for task, compute, sent, held in rows}
    return totals | {"weights": predicted.stored, "operators": operators}


def with_prices(
    problem: ModelShardingProblem, plan: ModelShardingPlan, document: Any
) -> ModelShardingProblem:
    """The problem, in which this plan costs what `encode_prices` recorded."""
    prices, details = validate(PricesSchema, document), None
    names = [task.operator.name for task in problem.flow.tasks]
    if prices.operators and prices.operators.keys() == set(names):
        rows = [prices.operators[name] for name in names]
        memory = np.array([row[2:] for row in rows], np.int64).ravel()
        details = Forecast([r[0] for r in rows], [r[1] for r in rows], prices.weights, memory)
    return replace(problem, priced=Priced(plan, prices.seconds, prices.peak_memory, details))


def version_1_prices(
    problem: ModelShardingProblem, plan: ModelShardingPlan, stored: PlanSchema
) -> tuple[dict[str, Any] | None, list[str]]:
    """The totals of a file that has no prices, or None if it needs none or was edited; and notes.

    Such a file has no digest of its plan either. But its history starts with a bound that depends
    on every operator's price and not on the plan. If that bound still comes out the same, the
    cost model has not changed for this model, and another cost can only mean an edit.
    """
    verdict = evaluate(problem, plan)
    last = stored.history[-1].objective if stored.history else None
    if not math.isfinite(verdict.cost) or not stored.memory or not _same(stored.objective, last):
        return None, []
    peak, stored_peak = max(verdict.memory.values()), max(stored.memory.values())
    if _same(stored.objective, verdict.cost):
        if peak == stored_peak:
            return None, []
    elif _same(stored.history[0].bound, lower_bound(problem)):
        return None, []
    note = (
        "these are the stored figures of a version 1 plan, which apply unless it was edited; "
        f"today's cost model gives it {format_seconds(verdict.cost)} and {format_bytes(peak)}"
    )
    return {"seconds": stored.objective, "peak_memory": stored_peak}, [note]


def _same(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-9)
