"""ONNX Runtime sessions whose failures are readable."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime as ort

from shardplan.model.errors import InputError


class Session:
    """A model on the CPU, unoptimised: fusions differ between a model and its parts."""

    def __init__(self, model: Path | bytes, options: ort.SessionOptions | None = None) -> None:
        self._name = model.name if isinstance(model, Path) else "a part of the model"
        options = options or ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with self._explaining("load"):
            self.native = ort.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Feeds the model the tensors that it takes, and returns its outputs by name."""
        names = [output.name for output in self.native.get_outputs()]
        feeds = {value.name: tensors[value.name] for value in self.native.get_inputs()}
        with self._explaining("run"):
            return dict(zip(names, self.native.run(names, feeds), strict=True))

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            cause = " ".join(str(error).split())
            raise InputError(f"ONNX Runtime cannot {action} {self._name}: {cause}") from error
