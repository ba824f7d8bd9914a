"""Holds the results of reshard.toml against XLA, the baselines and the independent replay.

Usage: python experiments/reshard.py RESULTS DATA CHECKER
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import shardplan
from shardplan.batch.results import read_results
from shardplan.heuristics.reshard.baselines import BASELINES
from shardplan.model.reshard.bounds import byte_floor
from shardplan.model.reshard.evaluate import evaluate, step_costs


def figures(problem, steps):
    costs = step_costs(problem, steps)
    return {
        "time": sum(cost.seconds for cost in costs),
        "messages": sum(cost.messages for cost in costs),
        "sent": np.max(sum(cost.sent for cost in costs)),
        "received": np.max(sum(cost.received for cost in costs)),
        "peak": max(evaluate(problem, steps).memory.values()),
    }


def against_xla(runs, cases, score):
    rows = []
    for name, result in runs.items():
        case = cases[name.rpartition("#")[2]]
        replay = score(case, json.loads(json.dumps({"steps": shardplan.transfers(result)})))
        memory = 2 * max(case["source_tile_bytes"], case["target_tile_bytes"])
        assert replay["collectives_only"] and replay["peak_bytes"] <= memory, name
        assert byte_floor(result.problem) == case["floor_bytes"], name
        ours, theirs = replay["received_bytes"], case["xla_received_bytes"]
        assert ours == result.objective, name
        collectives = sum(step.kind != "slice" for step in result.plan)
        rows.append((case["floor_bytes"], ours, theirs, collectives, len(case["xla_collectives"])))
    floor, ours, theirs, our_steps, their_steps = np.array(rows).T
    for label, moved, steps in (("shardplan", ours, our_steps), ("XLA", theirs, their_steps)):
        ratios = moved[floor > 0] / floor[floor > 0]
        print(
            f"  {label}: {gmean(ratios):.3f} x floor, at most {ratios.max():.2f}, "
            f"{(ratios == 1).sum()} of {len(ratios)} at it, {steps.mean():.2f} collectives"
        )
    print(f"  fewer bytes than XLA on {(ours < theirs).sum()}, more on {(ours > theirs).sum()}")


def against_baselines(results):
    """Each baseline's figures over the plan's, where the baseline fits and something moves."""
    for name, baseline in BASELINES.items():
        ratios = []
        for result in results:
            if result.baselines[name] is not None and result.objective:
                assert result.objective <= result.baselines[name]
                theirs = figures(result.problem, baseline(result.problem, result.limits))
                ratios.append(pd.Series(theirs) / pd.Series(figures(result.problem, result.plan)))
        fits = sum(result.baselines[name] is not None for result in results)
        means = pd.DataFrame(ratios).apply(gmean).round(2).to_dict() if ratios else ""
        print(f"  {name}: fits {fits}", means)


def main(folder, data, checker):
    cases = json.loads((data / "reshard" / "xla_cases.json").read_text())
    for group, runs in read_results(folder).groupby("group"):
        print(
            f"{group}: {runs.status.value_counts().to_dict()}, largest gap {runs.gap.max():.1%}, "
            f"median {1e3 * runs.seconds.median():.0f} ms, at most {runs.seconds.max():.2f} s"
        )
        results = [shardplan.load(folder / plan) for plan in runs.plan]
        if "bytes" in group:
            by_name = dict(zip(runs.input, results, strict=True))
            score = runpy.run_path(str(checker))["score"]
            against_xla(by_name, {case["id"]: case for case in cases}, score)
        else:
            against_baselines(results)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
