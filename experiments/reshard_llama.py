"""Llama-3-70B from 64-way FSDP on 8 hosts to eight 4-way tensor-parallel replicas on 4 others.

Usage: python experiments/reshard_llama.py DATA
"""

import json
import sys
import time
from pathlib import Path

import shardplan
from shardplan.api.overview import headline

RULES = {"*norm.weight": "-", "*.o_proj.*": "-,tp", "*.down_proj.*": "-,tp", "*": "tp"}


def model(llama, shrink=1):
    layers = {
        llama["layer_prefix"].format(i=layer) + name: shape
        for layer in range(llama["num_layers"])
        for name, shape in llama["per_layer"].items()
    }
    shapes = layers | llama["other"]
    return {
        "arrays": {name: [size // shrink for size in shape] for name, shape in shapes.items()},
        "dtype": llama["dtype"],
        "source": {"mesh": "fsdp=64", "rules": {"*": "fsdp"}},
        "target": {"mesh": "replica=8,tp=4", "devices": "64-95", "rules": RULES},
        "spare": 2**31 // shrink**2,
    }


def main(data):
    llama = json.loads((data / "reshard" / "llama_params.json").read_text())["llama-3-70b"]
    reshard = shardplan.reshard
    for cluster in ("12x8xh100", "12x8xa100-pcie"):
        started = time.monotonic()
        result = reshard(model(llama), cluster=cluster)
        print(cluster, headline(result), f"{time.monotonic() - started:.1f} s with reading")
        print(f"  {result.plan.num_waves} waves; baselines: {result.baselines}")
    small = reshard(model(llama, shrink=128), cluster="12x8xh100", method="greedy")
    report = shardplan.run(small)
    print(f"every dim 128 times smaller: matches {report.matches}, {report.details}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
