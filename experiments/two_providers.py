"""Counts the nodes that stock ONNX Runtime puts where an exported plan says.

    python experiments/two_providers.py PLAN.json...

The plans are for one accelerator and a CPU. WebGPU stands in for the accelerator: see
docs/benchmarks/onnx.md for a set-up that needs no GPU.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnxruntime as ort
import onnxruntime_ep_webgpu

import shardplan


def report(plan: str) -> None:
    homes = shardplan.assignment(shardplan.load(plan))
    options = ort.SessionOptions()
    options.log_severity_level = 3
    webgpu = [d for d in ort.get_ep_devices() if d.ep_name == "WebGpuExecutionProvider"]
    options.add_provider_for_devices(webgpu[:1], {})
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with tempfile.TemporaryDirectory() as folder:
        shardplan.export(plan, "ort", folder)
        for key, value in json.loads(Path(folder, "model.session.json").read_text()).items():
            options.add_session_config_entry(key, value)
        session = ort.InferenceSession(Path(folder, "model.onnx"), options)
    placed = [
        (node.op_type, (part.ep_name == "CPUExecutionProvider") == (homes[node.name] == "cpu"))
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if node.name in homes
    ]
    misses = Counter(op_type for op_type, as_planned in placed if not as_planned)
    print(f"{plan}: {len(placed) - misses.total()} of {len(placed)} as planned; {dict(misses)}")


if __name__ == "__main__":
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    for argument in sys.argv[1:]:
        report(argument)
