"""The JSON that ONNX Runtime's profiler writes.

A GPU works asynchronously, so a `Node` event times only the launch. The work is in the `Kernel`
events that follow it in the file, which only a build with GPU profiling writes.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, RootModel

from shardplan.formats.files import read_json, reading
from shardplan.formats.schema import validate
from shardplan.model.errors import InputError
from shardplan.model.hardware.device import CPU

_SUFFIX = "_kernel_time"
_KINDS = {"CPU": CPU, "Dnnl": CPU, "Xnnpack": CPU, "QNN": "npu", "VitisAI": "npu"}
_ASYNCHRONOUS = {"CUDA", "ROCM", "Tensorrt"}

TypedShape = dict[str, list[NonNegativeInt]]


class _Arguments(BaseModel):
    op_name: str = ""
    parent_name: str = ""
    provider: str = "CPUExecutionProvider"
    output_type_shape: list[TypedShape] = Field(default_factory=list)


class _Event(BaseModel):
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float = 0
    dur: NonNegativeFloat = Field(default=0, allow_inf_nan=False)
    args: _Arguments = _Arguments()


class _Trace(RootModel[list[_Event]]):
    pass


@dataclass
class _Run:
    """One run of one node, with the microseconds of each kernel that it launched."""

    event: _Event
    kernels: list[float] = field(default_factory=list)

    @property
    def provider(self) -> str:
        return self.event.args.provider.removesuffix("ExecutionProvider")

    @property
    def kind(self) -> str:
        return _KINDS.get(self.provider, "gpu")

    def encloses(self, other: "_Run") -> bool:
        outer, inner = self.event, other.event
        return outer.ts < inner.ts and inner.ts + inner.dur <= outer.ts + outer.dur


@dataclass
class NodeRecord:
    """A node's seconds per run by device kind, and its largest outputs as (ONNX type, shape)."""

    runs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    outputs: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)

    def seconds(self, kind: str) -> float:
        """The median, without the first run if there are others, since that one is slower."""
        return statistics.median(self.runs[kind][1:] or self.runs[kind])


@dataclass(frozen=True)
class Profile:
    records: dict[tuple[str, str], NodeRecord]
    notes: tuple[str, ...] = ()

    def find(self, name: str | None, op_type: str, position: int) -> NodeRecord | None:
        """The profiler calls an unnamed node by its type and index."""
        return self.records.get((name or f"{op_type}_{position}", op_type))


def read_profile(path: Path) -> Profile:
    """The times and output shapes of the nodes in a profile."""
    with reading(path):
        trace = read_json(path)
        if isinstance(trace, dict):  # As trace viewers save it.
            trace = trace.get("traceEvents", [])
        runs = _runs(validate(_Trace, trace).root)
        if not runs:
            raise InputError("not an ONNX Runtime profile: it has no node events")
    _add_kernels_of_subgraphs(runs)
    traced = {run.provider for run in runs if run.kernels and run.kind != CPU}
    launching = {(run.event.name, run.provider) for run in runs if run.kernels}
    records: dict[tuple[str, str], NodeRecord] = defaultdict(NodeRecord)
    for run in runs:
        event = run.event
        record = records[event.name.removesuffix(_SUFFIX), event.args.op_name]
        if run.provider not in traced:
            record.runs[run.kind].append(event.dur * 1e-6)
        elif run.kernels or (event.name, run.provider) not in launching:  # Or else they were lost.
            record.runs[run.kind].append(sum(run.kernels) * 1e-6)
        outputs = [(t, tuple(s)) for o in event.args.output_type_shape for t, s in o.items()]
        record.outputs = max(outputs, record.outputs, key=_num_elements)
    notes = tuple(
        f"{path.name} has no kernel events, so its {provider} times are those of the launches, and "
        "may be far too short; record it with a build that has ENABLE_CUDA_PROFILING"
        for provider in sorted(({run.provider for run in runs} & _ASYNCHRONOUS) - traced)
    )
    return Profile(dict(records), notes)


def _runs(events: list[_Event]) -> list[_Run]:
    """The nodes' runs by start. Kernels go by their place in the file, as they may start late."""
    runs: list[_Run] = []
    latest: dict[str, _Run] = {}
    for event in events:
        if event.cat == "Node" and event.name.endswith(_SUFFIX):
            latest[event.name] = _Run(event)
            runs.append(latest[event.name])
        elif event.cat == "Kernel" and event.args.parent_name in latest:
            latest[event.args.parent_name].kernels.append(event.dur)
    return sorted(runs, key=lambda run: run.event.ts)


def _add_kernels_of_subgraphs(runs: list[_Run]) -> None:
    """A node such as Loop is also charged the kernels of the nodes that ran within it."""
    open_runs: dict[int | str, list[_Run]] = defaultdict(list)
    for run in runs:
        outer_runs = open_runs[run.event.tid]
        while outer_runs and not outer_runs[-1].encloses(run):
            outer_runs.pop()
        for outer in outer_runs:
            outer.kernels += run.kernels
        outer_runs.append(run)


def _num_elements(outputs: list[tuple[str, tuple[int, ...]]]) -> int:
    return sum(math.prod(shape) for _, shape in outputs)
