"""Places, exports and runs models as Hugging Face's exporter writes them, with their real weights.

usage: python experiments/real_exports.py FOLDER

FOLDER holds one export for each name in MODELS, made in an environment of its own with
`optimum-cli export onnx --model MODEL FOLDER/NAME`. Each file gets three H100s that hold 80% of
what it needs on one.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "detr": "facebook/detr-resnet-50",
}
FLAGS = {
    "gpt2/model": "--context 256",
    "bert/model": "--dim batch_size=1 --dim sequence_length=128",
    "t5/encoder_model": "--dim batch_size=1 --dim encoder_sequence_length=64",
    "t5/decoder_model_merged": "--context 128 --dim encoder_sequence_length=64",
    "whisper/encoder_model": "--dim batch_size=1",
    "whisper/decoder_model_merged": "--context 448 --dim encoder_sequence_length=1500",
    "detr/model": "--dim batch_size=1 --dim num_channels=3 --dim height=480 --dim width=640",
}


def shardplan(*arguments):
    command = [sys.executable, "-m", "shardplan", *map(str, arguments), "--json"]
    answer = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(answer)


def main(folder):
    print("| File | Flags | Memory each | Status | Gap | Parts | `run` | Largest error |")
    print("|---|---|---|---|---|---|---|---|")
    for name, flags in FLAGS.items():
        place = ["place", Path(folder, f"{name}.onnx"), *flags.split()]
        whole = shardplan(*place, "--cluster", "h100")
        megabytes = round(0.8 * whole["memory"]["h100"] / 1e6)
        with tempfile.TemporaryDirectory() as scratch:
            plan, parts = Path(scratch, "plan.json"), Path(scratch, "parts")
            result = shardplan(
                *place, "--cluster", "3xh100", "--memory", f"{megabytes}MB", "-o", plan
            )
            shardplan("export", plan, "--format", "onnx", "-o", parts)
            count = len(json.loads((parts / "manifest.json").read_text())["parts"])
            report = shardplan("run", plan)
        verdict = "matches" if report["matches"] else "differs"
        print(
            f"| `{name}` | `{flags}` | {megabytes} MB | {result['status']} | {result['gap']:.1%} "
            f"| {count} | {verdict} | {report['max_abs_error']:.2g} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
