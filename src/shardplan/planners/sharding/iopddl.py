"""The problems and solutions of the IOPDDL contest (ASPLOS and EuroSys 2025)."""

from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field, RootModel

from shardplan.formats.schema import Schema, validate
from shardplan.model.arrays import Ints
from shardplan.model.errors import InputError
from shardplan.model.sharding.evaluate import malformation
from shardplan.model.sharding.problem import Choice, ShardingProblem

MAX_NODES = 1_000_000
MAX_EDGES = 4_000_000

# A file can hold millions of entries, so validation stops at the first bad one.
Row = Annotated[list[int], Field(fail_fast=True)]
NodeRows = Annotated[list[Row], Field(fail_fast=True, max_length=MAX_NODES)]
EdgeRows = Annotated[list[Row], Field(fail_fast=True, max_length=MAX_EDGES)]


class NodesSchema(Schema):
    intervals: NodeRows
    costs: NodeRows
    usages: NodeRows


class EdgesSchema(Schema):
    nodes: EdgeRows
    costs: EdgeRows


class LimitSchema(Schema):
    usage_limit: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class ProblemSchema(LimitSchema):
    name: str = ""
    nodes: NodesSchema
    edges: EdgesSchema = EdgesSchema(nodes=[], costs=[])


class FileSchema(Schema):
    problem: ProblemSchema


def decode_problem(document: Any) -> ShardingProblem:
    problem = validate(FileSchema, document).problem
    nodes, edges = problem.nodes, problem.edges
    return ShardingProblem.from_rows(
        nodes.costs,
        nodes.usages,
        nodes.intervals,
        edges.nodes,
        edges.costs,
        problem.usage_limit,
        problem.name,
    )


def encode_problem(problem: ShardingProblem) -> dict[str, Any]:
    nodes = {
        "intervals": problem.intervals.tolist(),
        "costs": _rows(problem.costs, problem.starts),
        "usages": _rows(problem.usages, problem.starts),
    }
    edges = {
        "nodes": problem.edges.tolist(),
        "costs": _rows(problem.edge_costs, problem.table_starts),
    }
    limit = {} if problem.limit is None else {"usage_limit": problem.limit}
    return {"problem": {"name": problem.name, "nodes": nodes, "edges": edges, **limit}}


def decode_choice(problem: ShardingProblem, document: Any) -> Choice:
    choice = tuple(validate(RootModel[Row], document).root)
    if fault := malformation(problem, choice):
        raise InputError(f"plan: {fault}")
    return choice


def encode_choice(choice: Choice) -> list[int]:
    return [int(strategy) for strategy in choice]


def _rows(flat: Ints, starts: Ints) -> list[list[int]]:
    return [flat[start:stop].tolist() for start, stop in pairwise(starts.tolist())]
