"""Holds the cost model's node times for the `cpu` preset against a profile taken on this CPU.

python experiments/operator_error.py MODEL.onnx [DIM=N ...]
"""

import sys
import tempfile

import numpy as np
from scipy.stats import spearmanr

import shardplan
from shardplan.model.units import format_seconds


def report(model: str, dims: dict[str, int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _, profile = shardplan.profile(model, folder, dims=dims, runs=10, threads=1)
        results = [
            shardplan.place(model, cluster="cpu", dims=dims, method="greedy", profile=source)
            for source in (None, profile)
        ]
    predicted, measured = (result.problem.workloads[0].times[:, 0] for result in results)
    factors = np.maximum(predicted / measured, measured / predicted)
    print(f"nodes: {len(measured)}")
    print(f"predicted: {format_seconds(predicted.sum())}")
    print(f"measured: {format_seconds(measured.sum())}")
    print(f"a node is off by a factor of: {np.median(factors):.1f}, at worst {factors.max():.1f}")
    print(f"rank correlation: {spearmanr(predicted, measured).statistic:.2f}")


if __name__ == "__main__":
    pairs = (argument.split("=") for argument in sys.argv[2:])
    report(sys.argv[1], {name: int(size) for name, size in pairs})
