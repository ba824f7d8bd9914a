"""The JSON that ONNX Runtime's profiler writes."""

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

TypedShape = dict[str, list[NonNegativeInt]]


class _Arguments(BaseModel):
    op_name: str = ""
    provider: str = "CPUExecutionProvider"
    output_type_shape: list[TypedShape] = Field(default_factory=list)


class _Event(BaseModel):
    cat: str = ""
    name: str = ""
    ts: float = 0
    dur: NonNegativeFloat = Field(default=0, allow_inf_nan=False)
    args: _Arguments = _Arguments()


class _Trace(RootModel[list[_Event]]):
    pass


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

    def find(self, name: str | None, op_type: str, position: int) -> NodeRecord | None:
        """The profiler calls an unnamed node by its type and index."""
        return self.records.get((name or f"{op_type}_{position}", op_type))


def read_profile(path: Path) -> Profile:
    """The times and output shapes of the nodes in a profile."""
    records: dict[tuple[str, str], NodeRecord] = defaultdict(NodeRecord)
    with reading(path):
        trace = read_json(path)
        if isinstance(trace, dict):  # As trace viewers save it.
            trace = trace.get("traceEvents", [])
        for event in sorted(validate(_Trace, trace).root, key=lambda event: event.ts):
            if event.cat != "Node" or not event.name.endswith(_SUFFIX):
                continue
            record = records[event.name.removesuffix(_SUFFIX), event.args.op_name]
            kind = _KINDS.get(event.args.provider.removesuffix("ExecutionProvider"), "gpu")
            record.runs[kind].append(event.dur * 1e-6)
            outputs = [(t, tuple(s)) for o in event.args.output_type_shape for t, s in o.items()]
            record.outputs = max(outputs, record.outputs, key=_num_elements)
        if not records:
            raise InputError("not an ONNX Runtime profile: it has no node events")
    return Profile(dict(records))


def _num_elements(outputs: list[tuple[str, tuple[int, ...]]]) -> int:
    return sum(math.prod(shape) for _, shape in outputs)
