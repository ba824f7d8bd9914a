"""Solves a linear model with HiGHS, through MathOpt."""

import datetime
import math
import time

from ortools.math_opt import model_pb2
from ortools.math_opt.python import mathopt

from shardplan.model.result import Status
from shardplan.solvers.core.backend import SOLVER_GAP, Outcome, Request, SolverError
from shardplan.solvers.core.linear import Expr, LinearModel

_RANGE = 1e3
"""Levels and rows are scaled to this size, where the solver's absolute tolerances are harmless."""
_NEGLIGIBLE = 1e-5
"""Scaled coefficients below this are replaced by their most lenient value."""
_SLACK = 1e-5
"""Added to each scaled row, so that rounding in the solver never removes a plan that just fits."""
_COST_RANGE, _COST_MARGIN = 1e6, 1e-3
"""The largest scaled cost, and what bounds give up: the solver takes closer costs for equal."""

_STATUSES = {
    mathopt.TerminationReason.OPTIMAL: Status.OPTIMAL,
    mathopt.TerminationReason.FEASIBLE: Status.FEASIBLE,
    mathopt.TerminationReason.INFEASIBLE: Status.INFEASIBLE,
    mathopt.TerminationReason.INFEASIBLE_OR_UNBOUNDED: Status.INFEASIBLE,  # All are bounded.
    mathopt.TerminationReason.NO_SOLUTION_FOUND: Status.UNKNOWN,
}


def solve_mip(request: Request) -> Outcome:
    """Hooks are for CP-SAT alone, so here plans that break a user's constraint are cut off."""
    started, model = time.monotonic(), request.model
    units = [max(1.0, upper / _RANGE) for upper in model.uppers]
    cost_unit = max(1.0, _magnitude(model.objective, units) / _COST_RANGE)
    native = mathopt.Model.from_model_proto(_to_proto(model, units, cost_unit))
    variables = list(native.variables())
    hints = []
    if request.hinted:
        scaled = (value / unit for value, unit in zip(model.hints(), units, strict=True))
        hints.append(mathopt.SolutionHint(dict(zip(variables, scaled, strict=True))))
    remaining = max(0.0, request.limits.time_limit - (time.monotonic() - started))
    parameters = mathopt.SolveParameters(
        time_limit=datetime.timedelta(seconds=remaining),
        random_seed=request.limits.seed,
        relative_gap_tolerance=SOLVER_GAP,
        absolute_gap_tolerance=0,
    )
    result = mathopt.solve(
        native,
        mathopt.SolverType.HIGHS,
        params=parameters,
        model_params=mathopt.ModelSolveParameters(solution_hints=hints),
    )
    status = _STATUSES.get(result.termination.reason)
    if status is None:
        raise SolverError(f"the MIP solver failed: {result.termination}")
    if status is Status.INFEASIBLE:
        return Outcome(status)
    scaled_bound = max(0.0, result.termination.objective_bounds.dual_bound - _COST_MARGIN)
    bound = math.ceil(scaled_bound * cost_unit)  # The objective is a whole number.
    if not result.has_primal_feasible_solution():
        return Outcome(status, bound=bound)
    found = zip(result.variable_values(variables), units, strict=True)
    return Outcome(status, [round(value * unit) for value, unit in found], bound)


def _magnitude(expr: Expr, units: list[float]) -> float:
    """The most that one term can contribute."""
    reach = (abs(c) * (units[i] * _RANGE if units[i] > 1 else 1) for i, c in expr.terms.items())
    return max(reach, default=1.0)


def _to_proto(model: LinearModel, units: list[float], cost_unit: float) -> model_pb2.ModelProto:
    proto = model_pb2.ModelProto()
    proto.variables.ids.extend(range(len(units)))
    proto.variables.lower_bounds.extend([0.0] * len(units))
    proto.variables.upper_bounds.extend(
        u / unit for u, unit in zip(model.uppers, units, strict=True)
    )
    conditions = {index for row in model.rows for index in row.when.terms}
    proto.variables.integers.extend(d or i in conditions for i, d in enumerate(model.is_decision))
    proto.objective.offset = model.objective.constant / cost_unit
    for index, coefficient in sorted(model.objective.terms.items()):
        proto.objective.linear_coefficients.ids.append(index)
        proto.objective.linear_coefficients.values.append(coefficient * units[index] / cost_unit)
    rows, matrix = proto.linear_constraints, proto.linear_constraint_matrix
    for number, (expr, equality, when) in enumerate(model.rows):
        if when.terms:
            expr += (when - 1) * model.upper(expr)
        unit = 1.0 if equality else max(1.0, _magnitude(expr, units) / _RANGE)
        limit = -expr.constant / unit + (_SLACK if unit > 1 else 0.0)
        for index, coefficient in sorted(expr.terms.items()):
            scaled = coefficient * units[index] / unit
            if abs(scaled) * model.uppers[index] / units[index] < _NEGLIGIBLE:
                limit -= min(0.0, scaled) * model.uppers[index] / units[index]
                continue
            matrix.row_ids.append(number)
            matrix.column_ids.append(index)
            matrix.coefficients.append(scaled)
        rows.ids.append(number)
        rows.lower_bounds.append(limit if equality else -math.inf)
        rows.upper_bounds.append(limit)
    return proto
