"""The smallest planner: it deals jobs to two devices, so that the busier one ends soonest."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from shardplan.formats.files import StrPath, read_json
from shardplan.formats.plan import source_at
from shardplan.model.result import Evaluation, Result
from shardplan.planners.kind import Kind, Table, json_exporter
from shardplan.planners.views import MemoryView, Views
from shardplan.runtime.compare import RunReport
from shardplan.solvers.core.driver import Planner, SolveOptions, solve


def loads(jobs, devices):
    return dict(zip("ab", np.bincount(devices, jobs, 2).astype(int).tolist(), strict=True))


def evaluate(jobs, devices):
    return Evaluation(max(loads(jobs, devices).values()), (), loads(jobs, devices))


def try_all(search):
    for devices in np.ndindex(*[2] * len(search.problem)):
        search.offer(devices, "all")
    search.prove(search.cost)


PLANNER = Planner(
    "toy",
    evaluate,
    heuristics={"greedy": lambda jobs, limits: tuple(i % 2 for i in range(len(jobs)))},
    strategies={"auto": try_all},
    lower_bound=lambda jobs: sum(jobs) / 2,
    obstacle=lambda jobs: None,
)


def deal(input: StrPath, **options: Unpack[SolveOptions]) -> Result[Any, Any]:
    result = solve(PLANNER, read_json(Path(input)), **options)
    return replace(result, source=source_at(Path(input)))


def memory(jobs, devices):
    profiles = {name: np.array([load]) for name, load in loads(jobs, devices).items()}
    return MemoryView("step", profiles, dict.fromkeys(profiles))


def run(result, devices, options):
    return RunReport(sum(loads(result.problem, devices).values()) == sum(result.problem), 0, {}, {})


KIND = Kind(
    PLANNER,
    encode_problem=list,
    decode_problem=lambda stored, source: stored.problem,
    encode_plan=lambda jobs, devices: list(devices),
    decode_plan=lambda jobs, document: tuple(document),
    describe=lambda jobs: ("makespan", "s"),
    tables=lambda jobs, devices: [Table("Dealt jobs", ["device"], [[str(d)] for d in devices])],
    exporters={"loads": json_exporter(loads)},
    run=run,
    views=Views(memory),
    full_memory=sum,
)
