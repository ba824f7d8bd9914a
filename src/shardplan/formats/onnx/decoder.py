"""Recognises a model that generates tokens, and what each of its symbolic dims stands for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from shardplan.formats.onnx.dims import declared_dims, symbolic_dims
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.shapes.inference import Shapes
from shardplan.model.errors import InputError

_OF_THE_ENCODER = re.compile(r"encoder|cross")
"""Names an input that describes the source sequence, which does not grow as tokens are made."""

_PROMPT = 512
"""The default, where the context has room for it."""

_COSINE_TABLE = {
    ("com.microsoft", "GroupQueryAttention"): slice(7, 8),
    ("com.microsoft", "RotaryEmbedding"): slice(2, 3),
    ("", "RotaryEmbedding"): slice(1, 2),
}


class Role(Enum):
    BATCH = auto()
    NEW = auto()
    """The tokens that one run reads."""
    PAST = auto()
    """The tokens that are already in the cache."""
    TOTAL = auto()
    HEAD = auto()


@dataclass(frozen=True)
class Decoder:
    """How to feed a decoder.

    Attributes
    ----------
    tokens, mask, positions
        The names of these inputs. `tokens` takes ids or embeddings.
    roles, head_sizes
        By dim name.
    max_context
        The positions that its rotary tables cover, if it has any.
    has_encoder
        Whether it attends to an encoder's output, and so starts from one token.
    """

    tokens: str
    mask: str | None
    positions: str | None
    roles: Mapping[str, Role]
    head_sizes: Mapping[str, int]
    max_context: int | None
    has_encoder: bool

    def size(self, role: Role, dims: Mapping[str, int]) -> int | None:
        """What `dims` say about a role."""
        return next((size for name, size in dims.items() if self.roles.get(name) is role), None)

    def step_dims(self, dims: Mapping[str, int], new: int, past: int) -> dict[str, int]:
        """All dims of a run that reads `new` tokens after `past` ones. The rest are as given."""
        for name, size in self.head_sizes.items():
            if dims.get(name, size) != size:
                raise InputError(f"dim {name!r} is the size of the model's heads, which is {size}")
        if not new or self.size(Role.BATCH, dims) == 0:
            raise InputError("a decoder needs at least one sequence and one new token")
        lengths = {Role.NEW: new, Role.PAST: past, Role.TOTAL: new + past}
        sizes = lengths | {Role.BATCH: self.size(Role.BATCH, dims) or 1}
        derived = {name: sizes[role] for name, role in self.roles.items() if role in sizes}
        return {**self.head_sizes, **dims, **derived}

    def lengths(self, dims: Mapping[str, int]) -> tuple[int, int]:
        """The new and past tokens that `dims` describe. Either may follow from the total."""
        new, past, total = (self.size(role, dims) for role in (Role.NEW, Role.PAST, Role.TOTAL))
        if new is None and Role.NEW not in self.roles.values():
            new = 1
        if new is None:
            name = next(name for name, role in self.roles.items() if role is Role.NEW)
            raise InputError(f"this model has a KV cache; add --context TOKENS, or --dim {name}=N")
        if past is None:
            past = 0 if total is None else max(0, total - new)
        if total not in (None, new + past):
            raise InputError(f"{past} past and {new} new tokens do not make a total of {total}")
        return new, past

    def prompt_length(self, dims: Mapping[str, int], context: int, prompt: int | None) -> int:
        """The longest prompt to plan for: as given, as `dims` have it, or else the default."""
        as_dim = self.size(Role.NEW, dims) if Role.NEW in self.roles.values() else 1
        if prompt and as_dim not in (None, prompt):
            raise InputError(f"--prompt is {prompt}, but the sequence length is {as_dim}")
        usual = 1 if self.has_encoder else max(1, min(_PROMPT, context // 2))
        return prompt or as_dim or usual

    def branch_dims(self, dims: Mapping[str, int], with_past: bool) -> dict[str, int]:
        """The run that `dims` describe or, for a merged decoder's other branch, one next to it."""
        new, past = self.lengths(dims)
        if not with_past:
            return self.step_dims(dims, new, 0)
        return self.step_dims(dims, new, past) if past else self.step_dims(dims, 1, new)


def check_lengths(**lengths: int | None) -> None:
    """Refuses a `context`, and lengths within it, that are no numbers of tokens."""
    for name, tokens in lengths.items():
        flag = f"--{name.replace('_', '-')}"
        if tokens is not None and not (isinstance(tokens, int) and 0 < tokens <= 2**30):
            raise InputError(f"{flag} must be a number of tokens up to 2^30, not {tokens!r}")
        if tokens and not lengths["context"]:
            raise InputError(f"{flag} needs --context")


def require_decoder(decoder: Decoder | None, dims: Mapping[str, int]) -> Decoder:
    """The decoder that --context plans for. Raises `InputError` if `dims` contradict that."""
    if decoder is None:
        raise InputError(
            "--context needs a model with a KV cache that grows: past inputs with a symbolic "
            "length, and their present outputs"
        )
    for name in dims:
        if decoder.roles.get(name) in (Role.PAST, Role.TOTAL):
            raise InputError(f"dim {name!r} follows from --context; give only one of them")
    return decoder


def has_past(decoder: Decoder | None, dims: Mapping[str, int]) -> bool:
    """Whether a run at these dims continues a cache, which selects a merged decoder's branch."""
    return decoder is None or decoder.lengths(dims)[1] > 0


def is_of_the_encoder(name: object) -> bool:
    """Whether an input's name says that it belongs to the encoder of an encoder-decoder."""
    return bool(_OF_THE_ENCODER.search(str(name)))


def find_decoder(model: OnnxModel) -> Decoder | None:
    """None unless the model has a cache that grows, and an input for its tokens."""
    decoder_inputs = [value for value in model.inputs if not is_of_the_encoder(value.name)]
    growing = [past for past in model.caches if past in decoder_inputs]
    others = {
        str(value.name): value
        for value in decoder_inputs
        if value not in model.caches and value.shape
    }
    mask = next((name for name in others if "mask" in name), None)
    positions = next((name for name in others if "position" in name), None)
    sequences = [
        name
        for name, value in others.items()
        if name not in (mask, positions) and len(declared_dims(value)) > 1
    ]
    if not growing or not sequences:
        return None
    tokens = next((name for name in sequences if name.startswith("input")), sequences[0])
    axes = [
        (others[tokens], 0, Role.BATCH),
        (others[tokens], 1, Role.NEW),
        *((others[name], -1, Role.NEW) for name in others if name == positions),
        *((others[name], -1, Role.TOTAL) for name in others if name == mask),
        *((value, 0, Role.BATCH) for value in model.inputs),
        *((past, -2, Role.PAST) for past in growing),
        *((past, -1, Role.HEAD) for past in model.caches),
    ]
    roles: dict[str, Role] = {}
    for value, axis, role in axes:
        dims = declared_dims(value)
        if -len(dims) <= axis < len(dims) and isinstance(dim := dims[axis], str):
            roles.setdefault(dim, role)
    if Role.PAST not in roles.values():
        return None
    head_sizes = _head_sizes(model, roles) if Role.HEAD in roles.values() else {}
    max_context = min(_table_rows(model), default=None)
    has_encoder = len(decoder_inputs) < len(model.inputs)
    return Decoder(tokens, mask, positions, roles, head_sizes, max_context, has_encoder)


def _head_sizes(model: OnnxModel, roles: Mapping[str, Role]) -> dict[str, int]:
    """Reads symbolic head sizes off the attention nodes, whose first output does not need them."""
    model = model.branches.get(True, model)
    dims = {dim: int(roles.get(dim) is not Role.PAST) for dim in symbolic_dims(model)}
    shapes = Shapes(model, dims, use_declared=False)
    sizes = {}
    for past, present in model.caches.items():
        node, dim = present.producer(), (declared_dims(past) or [0])[-1]
        if node and isinstance(dim, str) and (heads := node.attributes.get_int("num_heads")):
            width = (shapes[node.outputs[0]].shape or [None])[-1]
            if width is not None:
                sizes[dim] = width // heads
    return sizes


def _table_rows(model: OnnxModel) -> Iterator[int]:
    for node in model.graph.all_nodes():
        for table in node.inputs[_COSINE_TABLE.get((node.domain, node.op_type), slice(0))]:
            if table and table.const_value is not None and len(table.const_value.shape) == 2:
                yield table.const_value.shape.numpy()[0]
