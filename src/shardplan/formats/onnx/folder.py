"""An exporter's folder with an encoder and its decoder, read as one merged decoder.

The encoder goes at the start of the branch without a past. It then runs once for each prompt, and
the cache that the decoder makes from its output is all that later runs need.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from shardplan.formats.files import read_json, reading
from shardplan.formats.onnx.merged import find_switch
from shardplan.model.errors import InputError

ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
ENCODER_PREFIX = "encoder_"
"""What the names of the encoder's inputs start with in the joined model."""

_HIDDEN_STATES = "encoder_hidden_states"


def model_at(path: Path) -> Path:
    """A file or an encoder's folder as it is, and for any other folder its one model."""
    if not path.is_dir() or all((path / name).is_file() for name in (ENCODER, DECODER)):
        return path
    models = list(path.glob("*.onnx"))
    if len(models) != 1:
        raise InputError(f"{path}: a folder must hold one model, or {ENCODER} and {DECODER}")
    return models[0]


def generation_setting(folder: Path, key: str) -> Any:
    """What a model's configuration files say about `key`, or None."""
    for file in (folder / "generation_config.json", folder / "config.json"):
        with reading(file):
            settings = read_json(file) if file.is_file() else None
        if isinstance(settings, dict) and settings.get(key) is not None:
            return settings[key]
    return None


def start_token(folder: Path) -> int:
    """The id that a folder's decoder starts from."""
    token = generation_setting(folder, "decoder_start_token_id")
    if not isinstance(token, int):
        raise InputError(f"{folder} gives no decoder_start_token_id; pass decoder_input_ids")
    return token


def join_encoder(encoder: ir.Model, decoder: ir.Model) -> dict[str, int | None]:
    """Moves the encoder into the decoder.

    Returns the dim of the source's length, with its size if the encoder fixes that.
    """
    outer, inner = decoder.graph, encoder.graph
    switch = find_switch(outer)
    known = {value.name: value for value in outer.inputs}
    if switch is None or _HIDDEN_STATES not in known or not inner.outputs:
        raise InputError(f"{DECODER} is not a merged decoder that reads {_HIDDEN_STATES}")
    if inner.opset_imports.get("") != outer.opset_imports.get(""):
        raise InputError("the encoder and the decoder were exported with different opsets")
    first_run = switch.attributes["else_branch"].as_graph()
    states, made = known[_HIDDEN_STATES], inner.outputs[0]
    if any(reader.graph is not first_run for reader in states.consumers()):
        raise InputError(f"the decoder reads {_HIDDEN_STATES} in every run, not only the first")
    lengths = _source_length(states, made)
    _rename(inner)
    nodes, weights = list(inner), list(inner.initializers.values())
    inputs = [value for value in inner.inputs if not value.is_initializer()]
    inner.inputs.clear()
    inner.outputs.clear()
    inner.initializers.clear()
    inner.remove(nodes)
    first_run.insert_before(first_run[0], nodes)
    states.replace_all_uses_with(made)
    others = [value for value in outer.inputs if value is not states]
    for value in inputs:
        if twin := known.get(value.name):
            twin.replace_all_uses_with(value)
            others.remove(twin)
    outer.inputs.clear()
    outer.inputs.extend([*inputs, *others])
    _share_weights(weights, outer)
    outer.opset_imports.update(inner.opset_imports)
    decoder.functions.update(encoder.functions)
    return lengths


def _source_length(states: ir.Value, made: ir.Value) -> dict[str, int | None]:
    if not states.shape or not made.shape or isinstance(dim := states.shape[1], int):
        return {}
    size = made.shape[1]
    return {str(dim): size if isinstance(size, int) else None}


def _rename(encoder: ir.Graph) -> None:
    """Keeps the encoder's names apart from the decoder's."""
    for value in encoder.inputs:
        if not value.is_initializer():
            value.name = f"{ENCODER_PREFIX}{value.name}"
    for graph in (encoder, *encoder.subgraphs()):
        made = [value for node in graph for value in node.outputs if value.name]
        for value in (*graph.initializers.values(), *made):
            value.name = f"encoder:{value.name}"
        for node in graph:
            if node.name and not node.name.startswith("/encoder/"):
                node.name = f"/encoder/{node.name.lstrip('/')}"


def _share_weights(weights: list[ir.Value], outer: ir.Graph) -> None:
    """Adds weights to a graph, except those that it has already, such as a shared embedding."""
    alike = defaultdict(list)
    for value in outer.initializers.values():
        alike[_opening(value)].append(value)
    for weight in weights:
        key = _opening(weight)
        twins = (v for v in alike[key] if key and _content(v) == _content(weight))
        if twin := next(twins, None):
            weight.replace_all_uses_with(twin)
        else:
            outer.register_initializer(weight)


def _opening(weight: ir.Value) -> tuple[object, ...] | None:
    """What equal weights have in common and is quick to read, or None if the data is absent."""
    tensor = weight.const_value
    if tensor is None or tensor.dtype is ir.DataType.STRING:
        return None
    if isinstance(tensor, ir.ExternalTensor) and not Path(tensor.path).is_file():
        return None
    return tensor.dtype, tensor.shape.numpy(), tensor.numpy().flat[:16].tobytes()


def _content(weight: ir.Value) -> bytes | None:
    return None if weight.const_value is None else weight.const_value.tobytes()
