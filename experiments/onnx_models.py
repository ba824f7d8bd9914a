"""Plans and runs real ONNX models, and prints the tables of docs/benchmarks/onnx.md.

    python experiments/onnx_models.py DATA

DATA holds minilm_b1_s128_stats.csv and minilm_b1_s128_profile.json. The models are downloaded
with `huggingface_hub`.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import shardplan

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_DIMS = {"batch_size": 1, "sequence_length": 128}


def against_onnx_runtime(data: Path) -> None:
    print("| memory | status | seconds | plan (ms) | ort-greedy (ms) | greedy (ms) | ratio |")
    ratios = []
    for memory in ("45MB", "90MB", "135MB"):
        result = shardplan.place(
            hf_hub_download(MINILM, "onnx/model.onnx"),
            cluster="t4+cpu",
            memory=memory,
            dims=MINILM_DIMS,
            stats=data / "minilm_b1_s128_stats.csv",
            profile=data / "minilm_b1_s128_profile.json",
            time_limit=10,
        )
        costs = [result.objective, result.baselines["ort-greedy"], result.baselines["greedy"]]
        ratios.append(costs[1] / costs[0])
        times = " | ".join(f"{cost * 1e3:.2f}" for cost in costs)
        print(f"| {memory} | {result.status} | {result.seconds:.1f} | {times} | {ratios[-1]:.2f} |")
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}\n")


def splits_match() -> None:
    models = [
        (hf_hub_download(MINILM, "onnx/model.onnx"), MINILM_DIMS),
        (hf_hub_download(MINILM, "onnx/model_quantized.onnx"), MINILM_DIMS),
        (Path(__file__).parent.parent / "examples/tiny_llama.onnx", {}),
    ]
    for model, dims in models:
        for count in (2, 3, 4):
            result = shardplan.place(
                model, cluster=f"{count}xt4", dims=dims, objective="throughput", time_limit=2
            )
            report = shardplan.run(result)
            print(Path(model).name, f"on {len(set(result.plan))} devices:", report)


def others_plan() -> None:
    piper = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    speech = [
        (
            hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
            {"sequence_length": 64},
            {"speed": np.ones(1)},
        ),
        (
            hf_hub_download("rhasspy/piper-voices", piper),
            {"batch_size": 1, "phonemes": 64},
            {"input_lengths": np.array([64]), "scales": np.array([0.0, 1.0, 0.0])},
        ),
    ]
    for model, dims, inputs in speech:
        with tempfile.TemporaryDirectory() as folder:
            _, profile = shardplan.profile(model, folder, dims=dims, inputs=inputs, runs=1)
            at_half_memory(Path(model), dims=dims, profile=profile)
    for light in sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx")):
        at_half_memory(light)


def at_half_memory(model: Path, **options: object) -> None:
    need = shardplan.place(model, cluster="t4", method="greedy", **options).evaluation.memory["t4"]
    result = shardplan.place(model, cluster="t4+cpu", memory=need // 2, time_limit=20, **options)
    ratio = result.baselines["ort-greedy"] / result.objective
    cells = f"{result.status} | {result.gap:.2%} | {result.seconds:.1f} | {ratio:.2f}"
    print(f"| {model.stem} | {result.problem.num_nodes} | {cells} |", flush=True)


if __name__ == "__main__":
    against_onnx_runtime(Path(sys.argv[1]))
    splits_match()
    others_plan()
