"""Plans and runs SmolLM2, and prints the decoder tables of docs/benchmarks/onnx.md.

    python experiments/decoders.py plan MODEL.onnx
    python experiments/decoders.py run FOLDER

`plan` needs no weights. FOLDER is the output of onnxruntime-genai's model builder, and `run`
needs `tokenizers<1`.
"""

import sys
import time
from pathlib import Path

import numpy as np

import shardplan

CONTEXT = 2048
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"


def memory_needed(model: Path, **options: object) -> int:
    whole = shardplan.place(model, cluster="t4+cpu", pins={"*": "t4"}, **options)
    return whole.evaluation.memory["t4"]


def plan(model: Path) -> None:
    for shared in (False, True):
        options = {"context": CONTEXT, "shared_cache": shared}
        need = memory_needed(model, **options)
        print(f"\nshared cache: {shared}; the whole model needs {need / 1e6:.1f} MB")
        print("| memory | method | total (s) | first token (ms) | tokens/s | longest context |")
        for quarters in (1, 2, 3):
            memory, started = need * quarters // 4, time.perf_counter()
            result = shardplan.place(
                model, cluster="t4+cpu", memory=memory, time_limit=10, **options
            )
            seconds = time.perf_counter() - started
            rows = [(f"{result.status} in {seconds:.1f} s", result.objective, result.details)]
            for name, figures in result.details["baselines"].items():
                rows.append((name, result.baselines[name], figures))
            for name, cost, figures in rows:
                print(
                    f"| {memory / 1e6:.1f} MB | {name} | {cost:.3f} "
                    f"| {figures['time_to_first_token'] * 1e3:.0f} "
                    f"| {figures['tokens_per_second']:.0f} | {figures['longest_context']} |"
                )


def run(folder: Path) -> None:
    from tokenizers import Tokenizer

    model, tokenizer = folder / "model.onnx", Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = np.array([tokenizer.encode(QUESTION).ids])
    options = {"context": CONTEXT, "prompt": prompt.size}
    need = memory_needed(model, **options)
    for cluster in ("t4+cpu", "2xt4+cpu"):
        result = shardplan.place(model, cluster=cluster, memory=need // 4, time_limit=5, **options)
        for backend in ("sim", "mpi"):
            report = shardplan.run(result, backend=backend, inputs={"input_ids": prompt})
            answer = tokenizer.decode(report.details["tokens"][0])
            print(f"{len(set(result.plan))} devices, {backend}: {answer!r} {report}", flush=True)


if __name__ == "__main__":
    {"plan": plan, "run": run}[sys.argv[1]](Path(sys.argv[2]))
