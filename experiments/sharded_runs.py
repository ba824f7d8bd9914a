"""Shards models with too little memory to replicate their weights, and runs every plan.

    python experiments/sharded_runs.py examples/tiny_llama.onnx DATA/minilm.onnx

The outputs are compared with those of an ONNX Runtime session that has its default settings.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import shardplan
from shardplan.formats.onnx.dims import symbolic_dims
from shardplan.formats.onnx.model import OnnxModel
from shardplan.runtime.inputs import make_inputs

MESHES = {"2": 2, "4": 4, "8": 8, "2x2": 4}
MOST_MPI_RANKS = 4
MEMORY_SHARE = 0.8


def measure(path: Path) -> None:
    model = OnnxModel(path)
    dims = {name: 4 if "batch" in name else 32 for name in symbolic_dims(model)}
    inputs = make_inputs(model, dims, None, seed=0)
    stock = ort.InferenceSession(path)
    expected = {own.name: stock.run([own.name], inputs)[0] for own in stock.get_outputs()}
    weights = sum(onnx.numpy_helper.to_array(w).nbytes for w in onnx.load(path).graph.initializer)
    for mesh, devices in MESHES.items():
        memory = int(MEMORY_SHARE * weights)
        result = shardplan.shard(
            path, cluster=f"{devices}xh100", memory=memory, mesh=mesh, dims=dims
        )
        for backend in ("sim", "mpi") if devices <= MOST_MPI_RANKS else ("sim",):
            report = shardplan.run(result, backend=backend, inputs=inputs)
            error = max(np.abs(report.outputs[name] - own).max() for name, own in expected.items())
            counts = report.details
            print(
                f"{path.name:18} {mesh:>3} {backend}  gap {result.gap:.2%}  error {error:.1e}",
                f"bytes {counts['bytes_sent']:,} of {counts['planned_bytes_sent']:,}",
                f"peak {counts['peak_memory']:,} of {counts['planned_peak_memory']:,}",
                sep="  ",
                flush=True,
            )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        measure(Path(name))
