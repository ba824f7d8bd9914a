"""Sets a plan with transforms beside gather-then-slice, which is no schedule of this planner."""

from dataclasses import replace

from shardplan.model.result import Result
from shardplan.model.units import format_bytes
from shardplan.model.weight_sync.changes import Bundle
from shardplan.model.weight_sync.evaluate import SyncPlan, received_bytes
from shardplan.model.weight_sync.gather import gather_cost
from shardplan.model.weight_sync.problem import SyncProblem
from shardplan.planners.kind import Table

SyncResult = Result[SyncProblem, SyncPlan]

GATHER = "gather-then-slice"


def with_gather(result: SyncResult) -> SyncResult:
    """The result with that baseline, and both ways' bytes on the busiest device in `details`."""
    problem = result.problem
    if result.plan is None or not any(isinstance(entry, Bundle) for entry in problem.arrays):
        return result
    gather = gather_cost(problem)
    fits = (gather.memory <= problem.capacities).all()
    details = {
        "received_bytes": int(received_bytes(problem, result.plan).max()),
        "gather_received_bytes": int(gather.received.max()),
        "gather_peak_bytes": int(gather.memory.max()),
    }
    baselines = {**result.baselines, GATHER: gather.seconds if fits else None}
    return replace(result, baselines=baselines, details={**result.details, **details})


def comparison_tables(result: SyncResult) -> list[Table]:
    """The figures that `with_gather` added, if it did."""
    details = result.details
    if "received_bytes" not in details or result.evaluation is None:
        return []
    figures = {
        "this plan": (details["received_bytes"], max(result.evaluation.memory.values())),
        GATHER: (details["gather_received_bytes"], details["gather_peak_bytes"]),
    }
    rows = [(name, *map(format_bytes, sizes)) for name, sizes in figures.items()]
    return [Table("Busiest device", ("method", "bytes received", "peak memory"), rows)]
