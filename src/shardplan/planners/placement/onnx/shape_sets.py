"""The input shapes that one plan must serve, from the options that describe them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardplan.formats.onnx.decoder import Decoder, check_lengths, has_past, require_decoder
from shardplan.formats.onnx.dims import check_dims
from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.errors import InputError
from shardplan.model.placement.generation import DECODE, PREFILL

_NEW_TOKENS = 128
"""The default, where the context has room for it."""

MAX_SHAPE_SETS = 64


class ShapeSet(NamedTuple):
    """`with_past` says which branch of a merged decoder runs, and is None for other models."""

    name: str
    weight: float
    dims: Mapping[str, int]
    with_past: bool | None = None


@dataclass(frozen=True)
class ShapeOptions:
    """The arguments of `place` that have these names."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Sequence[Mapping[str, Any]] = ()
    context: int | None = None
    prompt: int | None = None
    new_tokens: int | None = None
    shared_cache: bool = False

    def __post_init__(self) -> None:
        check_lengths(context=self.context, prompt=self.prompt, new_tokens=self.new_tokens)
        if self.shared_cache and not self.context:
            raise InputError("--shared-cache needs --context")
        if len(self.shapes) > MAX_SHAPE_SETS:
            raise InputError(f"a plan may serve {MAX_SHAPE_SETS} shape sets at most")


def shape_sets(options: ShapeOptions, model: OnnxModel, decoder: Decoder | None) -> list[ShapeSet]:
    """Prefill and decode if there is a context, then the user's own sets."""
    sets = [_parse(entry, number, options.dims) for number, entry in enumerate(options.shapes, 1)]
    for dims in (options.dims, *(shapes.dims for shapes in sets)):
        check_dims(model, dims)
    if not sets and not options.context:
        sets = [ShapeSet("default", 1.0, options.dims)]
    if decoder:
        sets = [_completed(shapes, decoder, options.context) for shapes in sets]
    if options.context:
        sets = [*_generation(options, options.context, decoder), *sets]
    if model.switch:
        sets = _for_both_branches(sets, decoder)
    name, count = Counter(shapes.name for shapes in sets).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} shape sets are named {name!r}")
    return sets


def _for_both_branches(sets: list[ShapeSet], decoder: Decoder | None) -> list[ShapeSet]:
    """Gives each set the branch that its past calls for, and adds a set for one that is left."""
    sets = [shape_set._replace(with_past=has_past(decoder, shape_set.dims)) for shape_set in sets]
    for taken in {False, True} - {shape_set.with_past for shape_set in sets}:
        dims = decoder.branch_dims(sets[0].dims, taken) if decoder else sets[0].dims
        sets.append(ShapeSet("with past" if taken else "without past", 1.0, dims, taken))
    return sets


def _generation(options: ShapeOptions, context: int, decoder: Decoder | None) -> list[ShapeSet]:
    """One prompt into an empty cache, and each new token into a full one."""
    decoder = require_decoder(decoder, options.dims)
    prompt = decoder.prompt_length(options.dims, context, options.prompt)
    new_tokens = options.new_tokens or max(1, min(_NEW_TOKENS, context - prompt))
    if prompt + new_tokens > context:
        raise InputError(
            f"a prompt of {prompt} and {new_tokens} new tokens exceed the context of {context}"
        )
    return [
        ShapeSet(PREFILL, 1.0, decoder.step_dims(options.dims, prompt, 0)),
        ShapeSet(DECODE, float(new_tokens), decoder.step_dims(options.dims, 1, context - 1)),
    ]


def _completed(shapes: ShapeSet, decoder: Decoder, context: int | None) -> ShapeSet:
    new, past = decoder.lengths(shapes.dims)
    if context and new + past > context:
        raise InputError(f"shape set {shapes.name!r} exceeds the context of {context} tokens")
    return shapes._replace(dims=decoder.step_dims(shapes.dims, new, past))


def _parse(entry: Mapping[str, Any], number: int, common: Mapping[str, int]) -> ShapeSet:
    if not isinstance(entry, Mapping):
        raise InputError(f"shape set {number} must give sizes by dim name, not {entry!r}")
    dims = dict(entry)
    name, weight = str(dims.pop("name", f"shapes{number}")), dims.pop("weight", 1.0)
    if not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise InputError(f"the weight of shape set {name!r} must be above 0, not {weight!r}")
    return ShapeSet(name, float(weight), {**common, **dims})
