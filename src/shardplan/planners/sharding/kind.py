"""The sharding planner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Unpack

from shardplan.formats.files import StrPath, is_onnx, read_json, reading
from shardplan.formats.plan import PlanSchema, source_at, verify_source
from shardplan.formats.quantities import parse_bytes
from shardplan.formats.schema import validate
from shardplan.model.errors import InputError
from shardplan.model.model_sharding.rules import Rule
from shardplan.model.result import Result, Source
from shardplan.model.sharding.evaluate import chosen_costs, memory_profile
from shardplan.model.sharding.problem import Choice, ShardingProblem
from shardplan.model.units import format_bytes
from shardplan.planners.cluster_arguments import ClusterLike, load_cluster
from shardplan.planners.kind import Kind, Table, json_exporter
from shardplan.planners.sharding import iopddl
from shardplan.solvers.core.driver import SolveOptions, solve
from shardplan.solvers.sharding.planner import PLANNER
from shardplan.solvers.sharding.shortfall import ShardingResult, explained

_EMBEDDED_ENTRIES = 100_000
"""A plan file refers to its input for a problem with more costs than this."""


def shard(
    input: StrPath | Mapping[str, Any] | ShardingProblem,
    *,
    cluster: ClusterLike | None = None,
    memory: int | str | None = None,
    headroom: float | str | None = None,
    dims: Mapping[str, int] | None = None,
    mesh: str | int | Sequence[int] | None = None,
    rules: Mapping[str, Rule] | None = None,
    **options: Unpack[SolveOptions],
) -> Result[Any, Any]:
    """Chooses how each operator is split across devices.

    Parameters
    ----------
    input
        An ONNX model, an IOPDDL JSON (gzipped or not) or its content, or a problem.
    memory
        Each device's capacity. It replaces a problem's own limit.
    cluster, headroom, dims
        For an ONNX model, as in `place`.
    mesh
        The one mesh shape to use for a model, such as "2x4". By default all are searched.
    rules
        Sharding rules by operator type, which add to the built-in ones or replace them.
    """
    if not isinstance(input, Mapping | ShardingProblem) and is_onnx(Path(input)):
        from shardplan.planners.model_sharding.kind import shard_model  # It imports ONNX Runtime.

        source = source_at(Path(input), dims)
        if cluster is None:
            raise InputError("a model needs a cluster, such as --cluster 4xh100")
        devices = load_cluster(cluster, memory=memory, headroom=headroom)
        return shard_model(source, devices, mesh, rules or {}, **options)
    if cluster is not None or headroom is not None or dims or mesh is not None or rules:
        raise InputError("a cluster, headroom, dims, a mesh and rules apply only to ONNX models")
    return shard_problem(input, memory=memory, **options)


def shard_problem(
    input: StrPath | Mapping[str, Any] | ShardingProblem,
    *,
    memory: int | str | None = None,
    **options: Unpack[SolveOptions],
) -> ShardingResult:
    """Solves a problem whose strategies are already listed and priced."""
    limit = None if memory is None else parse_bytes(memory)
    if isinstance(input, ShardingProblem):
        source, problem = None, replace(input, in_file=False)
    elif isinstance(input, Mapping):
        source, problem = None, iopddl.decode_problem(dict(input))
    else:
        path = Path(input)
        source, problem = source_at(path), read_problem(path)
    if limit is not None:
        problem = replace(problem, limit=limit)
    result = solve(PLANNER, problem, **options)
    return replace(result if options.get("constraints") else explained(result), source=source)


def read_problem(path: Path) -> ShardingProblem:
    with reading(path):
        return replace(iopddl.decode_problem(read_json(path)), in_file=True)


def _encode_problem(problem: ShardingProblem) -> dict[str, Any]:
    if problem.in_file and len(problem.costs) + len(problem.edge_costs) > _EMBEDDED_ENTRIES:
        return {"usage_limit": problem.limit}
    return iopddl.encode_problem(problem)


def _decode_problem(stored: PlanSchema, source: Source | None) -> ShardingProblem:
    document = stored.problem
    if source is None or not isinstance(document, dict) or "problem" in document:
        return iopddl.decode_problem(document)
    verify_source(source)
    limit = validate(iopddl.LimitSchema, document).usage_limit
    return replace(read_problem(source.path), limit=limit)


def _tables(problem: ShardingProblem, choice: Choice) -> list[Table]:
    parts = zip(("nodes", "edges"), chosen_costs(problem, choice), strict=True)
    costs = [(part, f"{len(costs):,}", f"{sum(costs.tolist()):,}") for part, costs in parts]
    peak, limit = int(memory_profile(problem, choice).max(initial=0)), problem.limit
    memory = (
        format_bytes(peak),
        "unlimited" if limit is None else format_bytes(limit),
        f"{peak / limit:.1%}" if limit else "-",
    )
    return [
        Table("Cost", ("part", "count", "cost"), costs),
        Table("Memory", ("peak memory", "limit", "used"), [memory]),
    ]


def _refuse_to_run(*_: object) -> NoReturn:
    raise InputError("this plan has costs but no operators to run; shard an ONNX model instead")


KIND = Kind(
    PLANNER,
    encode_problem=_encode_problem,
    decode_problem=_decode_problem,
    encode_plan=lambda problem, choice: iopddl.encode_choice(choice),
    decode_plan=iopddl.decode_choice,
    describe=lambda problem: ("cost", ""),
    tables=_tables,
    exporters={"iopddl": json_exporter(lambda problem, choice: iopddl.encode_choice(choice))},
    run=_refuse_to_run,
)
