"""Runs the IOPDDL instances, has an independent checker score each solution, and prints the table.

python experiments/sharding.py DATA CHECKER.py RESULTS
"""

import argparse
import runpy
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import shardplan


def measure(plan: Path, checker: dict[str, Any], best: pd.DataFrame) -> dict[str, Any]:
    """One row of the table. Fails unless the checker gives the exported solution the same cost."""
    result = shardplan.load(plan)
    name, cost = result.source.path.name.partition(".")[0], result.objective
    with tempfile.TemporaryDirectory() as folder:
        shardplan.export(result, "iopddl", path := Path(folder) / "solution.json")
        problem = checker["load"](str(result.source.path))["problem"]
        checked = checker["score"](problem, checker["load"](str(path)))
    if checked != cost:
        raise SystemExit(f"{name}: the checker gives {checked}, not {cost}")
    plans = [step for step in result.history if step.objective is not None]
    greedy = result.baselines["greedy"]
    return {
        "instance": name,
        "cost": cost,
        "score": best.at[name, "contest_best"] / cost,
        "over_best_known": f"{cost / best.at[name, 'best_known'] - 1:+.4%}",
        "bound": int(result.bound),
        "gap": f"{result.gap:.2%}",
        "status": result.status,
        "greedy": greedy and greedy / cost,
        "first_plan_s": plans[0].seconds,
        "within_1%_s": next(step.seconds for step in plans if step.objective <= 1.01 * cost),
        "seconds": result.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "checker", "results"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    shardplan.run_batch(Path(__file__).with_suffix(".toml"), arguments.results, data=arguments.data)
    runs = shardplan.read_results(arguments.results)
    for run in runs[runs["objective"].isna()].itertuples():
        raise SystemExit(f"{run.input} has no plan: {run.reason}")
    checker = runpy.run_path(str(arguments.checker))
    best = pd.read_csv(arguments.data / "best.csv", index_col="instance")
    table = pd.DataFrame(measure(arguments.results / plan, checker, best) for plan in runs["plan"])
    table["peak_GB"] = runs["peak_memory"].to_numpy() / 1e9
    print(table.round(4).to_string(index=False))
    print(f"The checker confirms all {len(table)} costs. Mean score: {table['score'].mean():.4f}")


if __name__ == "__main__":
    main()
