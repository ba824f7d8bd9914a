"""The one driver: heuristics first, then a solver in a child process if they leave a gap."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, Unpack

from shardplan.heuristics.clock import Clock, timed_by
from shardplan.heuristics.compiled import CompiledLoops, reporting_to
from shardplan.model.errors import InputError, check_known, some_of, unknown_name
from shardplan.model.result import Evaluation, Limits, PlanT, ProblemT, Progress, Result, Status
from shardplan.solvers.core.child import SolverMethod, run_in_child
from shardplan.solvers.core.search import Constraint, Search
from shardplan.solvers.core.user_methods import guarded, import_function

Heuristic = Callable[[ProblemT, Limits], PlanT | None]
"""Returns a plan or None, within about `limits.time_limit` seconds."""

CONSTRAINED_NOTE = "the status and the bound refer to plans that keep "

_BASELINE_SHARE = 0.1
"""Of the remaining time, what each heuristic may use when a solver follows."""


@dataclass(frozen=True)
class Planner(Generic[ProblemT, PlanT]):
    """All that the driver needs to know about one kind of problem.

    Attributes
    ----------
    heuristics
        By name, in running order. They are the baselines and warm starts of every strategy.
    strategies
        By name: "auto", "cpsat" and "mip".
    lower_bound, obstacle
        Quick proofs: a bound on the cost, and a reason why no plan exists.
    on_request
        Heuristics that run only when named.
    loops
        The compiled loops that some methods need.
    """

    name: str
    evaluate: Callable[[ProblemT, PlanT], Evaluation]
    heuristics: Mapping[str, Heuristic[ProblemT, PlanT]]
    strategies: Mapping[str, SolverMethod[ProblemT, PlanT]]
    lower_bound: Callable[[ProblemT], float]
    obstacle: Callable[[ProblemT], str | None]
    on_request: frozenset[str] = frozenset()
    loops: CompiledLoops | None = None

    def heuristic(self, name: str) -> Heuristic[ProblemT, PlanT]:
        """A built-in heuristic, or a user's by its import name, "module:function"."""
        if name in self.heuristics:
            return self.heuristics[name]
        if ":" not in name and "." not in name:
            raise InputError(unknown_name("method", name, [*self.strategies, *self.heuristics]))
        return guarded(name, import_function(name), self.evaluate)


class SolveOptions(TypedDict, total=False):
    """The keyword arguments that all planners share.

    Attributes
    ----------
    method
        "auto" (the default), "cpsat", "mip", a heuristic's name or import name, or a callable.
    time_limit, workers, seed
        Seconds for the whole solve (60), solver threads (the cores, up to 8) and the seed (0).
    heuristics
        Further baselines and warm starts, by name.
    constraints
        Further rules. Plans, baselines and bounds then all refer to the constrained problem.
    warm_start
        False starts the solver without heuristics, for ablations.
    on_progress
        Is called whenever the cost or the bound improves.
    """

    method: str | Heuristic[Any, Any]
    time_limit: float
    workers: int
    seed: int
    heuristics: Mapping[str, Heuristic[Any, Any]]
    constraints: Sequence[Constraint[Any, Any]]
    warm_start: bool
    on_progress: Callable[[Progress], object]


def solve(
    planner: Planner[ProblemT, PlanT], problem: ProblemT, **options: Unpack[SolveOptions]
) -> Result[ProblemT, PlanT]:
    """Runs one method. Ctrl-C, a time-out and a solver fault all return the best plan so far."""
    check_known("option", options, sorted(SolveOptions.__optional_keys__))
    defaults = Limits()
    limits = Limits(
        options.get("time_limit", defaults.time_limit),
        options.get("workers", defaults.workers),
        options.get("seed", defaults.seed),
    )
    heuristics, strategy = _methods(planner, options)
    constraints, on_progress = options.get("constraints", ()), options.get("on_progress")
    search = Search(problem, planner.evaluate, limits, constraints, on_progress)
    names = tuple(dict.fromkeys(rule.name for rule in constraints))
    if constraints:
        search.note(CONSTRAINED_NOTE + some_of(names))
    baselines: dict[str, float | None] = {}
    plans: dict[str, PlanT] = {}
    interrupted = False
    try:
        if reason := planner.obstacle(problem):
            search.refute(reason)
            baselines = dict.fromkeys(heuristics)
        else:
            search.prove(planner.lower_bound(problem))
            share = _BASELINE_SHARE if strategy else 1.0
            asked_for = options.get("heuristics", {}) if strategy else heuristics
            with reporting_to(search.note):
                _run_heuristics(search, heuristics, share, baselines, plans, explain=asked_for)
        if strategy and not search.finished:
            run_in_child(search, strategy)
    except KeyboardInterrupt:
        interrupted = True
        search.note("the solve was interrupted")
    reasons = {
        Status.INFEASIBLE: search.refutation,
        Status.UNKNOWN: "no plan was found, but one may exist: try more time or another method",
    }
    return Result(
        planner.name,
        problem,
        search.status,
        search.plan,
        search.evaluation,
        bound=None if search.status is Status.INFEASIBLE else search.bound,
        method=search.method,
        seconds=search.elapsed,
        baselines=baselines,
        history=tuple(search.history),
        limits=limits,
        reason=reasons.get(search.status),
        notes=tuple(search.notes),
        interrupted=interrupted,
        baseline_plans=plans,
        constraints=names,
        fault=search.fault,
    )


def _methods(
    planner: Planner[ProblemT, PlanT], options: SolveOptions
) -> tuple[dict[str, Heuristic[ProblemT, PlanT]], SolverMethod[ProblemT, PlanT] | None]:
    """The heuristics to run, and the strategy that follows them, if any."""
    method, users = options.get("method", "auto"), options.get("heuristics", {})
    added = {name: guarded(name, heuristic, planner.evaluate) for name, heuristic in users.items()}
    if callable(method):
        name = getattr(method, "__name__", "custom")
        return {name: guarded(name, method, planner.evaluate)}, None
    if method not in planner.strategies:
        return {method: added.get(method) or planner.heuristic(method)}, None
    if not options.get("warm_start", True):
        return {}, planner.strategies[method]
    built_in = {n: h for n, h in planner.heuristics.items() if n not in planner.on_request}
    return added | built_in | added, planner.strategies[method]


def _run_heuristics(
    search: Search[ProblemT, PlanT],
    heuristics: Mapping[str, Heuristic[ProblemT, PlanT]],
    share: float,
    baselines: dict[str, float | None],
    plans: dict[str, PlanT],
    explain: Container[str],
) -> None:
    for name, heuristic in heuristics.items():
        if search.plan is not None and not search.remaining:
            search.note(f"no time was left for the baseline {name}")
            continue
        clock, plan = Clock(search.deadline, has_plan=search.plan is not None), None
        with timed_by(clock):
            plan = heuristic(search.problem, search.share(share))
        if clock.ran_out:
            search.note(f"the time ran out during {name}")
            if plan is None:
                continue
        evaluation = None if plan is None else search.offer(plan, name)
        baselines[name] = evaluation.cost if evaluation and evaluation.feasible else None
        if plan is not None and baselines[name] is not None:
            plans[name] = plan
        if evaluation and not evaluation.feasible and name in explain:
            search.note(f"the plan from {name} is infeasible: {evaluation.violations[0]}")
