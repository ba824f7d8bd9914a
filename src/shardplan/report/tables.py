"""Results as tables of formatted text."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from shardplan.batch.runs import OPTION_PREFIX
from shardplan.model.errors import some_of
from shardplan.model.result import meets
from shardplan.model.units import format_cost
from shardplan.planners.kind import Table
from shardplan.report.summary import (
    CONFIDENCE,
    FAILURES,
    choose_baseline,
    group_columns,
    summarize,
)


def summary_tables(results: pd.DataFrame, baseline: str | None, by: Sequence[str]) -> list[Table]:
    """The summary of all runs, then by group."""
    groupings = [[], groups] if (groups := group_columns(results, by)) else [[]]
    return [
        _summary(results, choose_baseline(results, baseline), grouping) for grouping in groupings
    ]


def detail_tables(results: pd.DataFrame) -> list[Table]:
    """The costs on each instance, and the runs that failed."""
    failed = results[results["status"].isin(FAILURES)]
    columns = ["instance", "method", "seed", "status", "reason"]
    rows = [[_cell(cell) for cell in row] for row in failed[columns].itertuples(index=False)]
    return [_costs(results), *([Table("Failed runs", columns, rows)] if rows else [])]


def caveats(results: pd.DataFrame) -> list[str]:
    """What a reader must know before quoting the figures."""
    notes = [
        f"the runs differ in their {column}: {' | '.join(values)}"
        for column in ("host", "versions")
        if len(values := results[column].dropna().unique()) > 1
    ]
    full = len(results.drop_duplicates(["instance", "seed"])) * results["method"].nunique()
    if missing := full - len(results):
        notes.append(f"{missing} runs are missing, so the methods differ in their instances")
    best = results["instance"].map(results.groupby("instance")["objective"].min())
    claimed = results["bound"].mask(results["status"] == "infeasible", float("inf"))
    disproved = results["instance"][best.notna() & claimed.notna() & ~meets(best, claimed)]
    if len(disproved):
        notes.append(
            f"one run's plan beats another's bound on {some_of(disproved.unique())}: unless the "
            "methods' options pose different problems, that bound is wrong"
        )
    return notes


def _summary(results: pd.DataFrame, baseline: str, groups: list[str]) -> Table:
    names = [group.removeprefix(OPTION_PREFIX) for group in groups]
    planless = [status for status in ("infeasible", "unknown") if status in set(results["status"])]
    counts = ("runs", "plans", "optimal", *planless, "failed")
    columns = (
        *(*names, "method", *counts, f"cost / {baseline}", f"{CONFIDENCE:.0%} interval"),
        *("compared", "win/tie/loss", "mean gap", "max gap", "mean seconds"),
    )
    rows = [
        (
            *(_cell(row[column]) for column in (*groups, "method", *counts)),
            _cell(row["ratio"], ".3f"),
            _interval(row["ratio_low"], row["ratio_high"]),
            _cell(row["compared"]),
            "{wins}/{ties}/{losses}".format(**row),
            _cell(row["mean_gap"], ".2%"),
            _cell(row["max_gap"], ".2%"),
            _cell(row["mean_seconds"], ".2f"),
        )
        for row in summarize(results, baseline=baseline, by=groups).to_dict("records")
    ]
    return Table(f"Summary by {', '.join(names)}" if names else "Summary", columns, rows)


def _costs(results: pd.DataFrame) -> Table:
    methods = list(results["method"].unique())
    rows = []
    for instance, runs in results.groupby("instance", sort=False):
        unit = next(iter(runs["unit"].dropna()), "")
        cells = {
            method: _mean_cost(of_method, unit) for method, of_method in runs.groupby("method")
        }
        bound = "-" if pd.isna(best := runs["bound"].max()) else format_cost(float(best), unit)
        rows.append((instance, *(cells.get(method, "-") for method in methods), bound))
    return Table("Mean predicted cost by instance", ("instance", *methods, "best bound"), rows)


def _mean_cost(runs: pd.DataFrame, unit: str) -> str:
    if not (plans := runs["objective"].count()):
        return ", ".join(runs["status"].unique())
    cost = format_cost(float(runs["objective"].mean()), unit)
    return cost if plans == len(runs) else f"{cost} ({plans} of {len(runs)})"


def _interval(low: float, high: float) -> str:
    return f"{low:.3f}\N{EN DASH}{high:.3f}" if low < high else "-"


def _cell(value: Any, spec: str = "") -> str:
    if pd.isna(value):
        return "-"
    return format(value, spec or (".12g" if isinstance(value, float) else ""))
