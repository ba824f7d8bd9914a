"""A decoder's graph for any prompt and cache up to a context, from its graphs at a few lengths.

The dims that differ between those graphs are marked, and are never split. Integers that the model
computes from its shapes become inputs where they are linear in the lengths, so that no `Shape`
operator has to read a tensor that is split. Any others are computed as the model does it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardplan.model.errors import InputError
from shardplan.model.operators.graph import Formula, Graph, Value


class Lengths(NamedTuple):
    """The tokens that one run reads, and those that are in its cache."""

    new: int
    past: int


def probes(prompt: int, context: int) -> list[Lengths]:
    """The largest run, the last decode step, the two other extremes, and a run between them all."""
    rest = context - prompt
    extremes = [(prompt, rest), (1, context - 1), (prompt, 0), (1, 0)]
    return [Lengths(*pair) for pair in (*extremes, ((prompt + 1) // 2, rest // 3))]


def for_any_length(graphs: Mapping[Lengths, Graph], prompt: int, context: int) -> Graph:
    """The graph of the largest run, with all that varies marked. `graphs` are at the `probes`."""
    largest, decode, *_ = (graphs[lengths] for lengths in probes(prompt, context))
    values, formulas = {}, {}
    for name, value in largest.values.items():
        samples = {lengths: graph.values[name] for lengths, graph in graphs.items()}
        values[name] = _marked(value, decode.values[name], list(samples.values()))
        is_open = values[name].integers is None and name not in largest.outputs
        if is_open and (formula := _linear(samples, prompt, context)):
            formulas[name] = formula
    for past in largest.caches:  # A later run holds a longer past than the largest one does.
        values[past] = replace(values[past], shape=decode.values[past].shape)
    operators = []
    fed: dict[str, Formula] = {}
    for operator in largest.operators:
        if operator.writes and all(name in formulas for name in operator.writes):
            fed |= {name: formulas[name] for name in operator.writes}
        else:
            operators.append(operator)
    for name in fed:  # Every device works these out whole.
        values[name] = replace(values[name], varying=tuple(enumerate(values[name].shape)))
    inputs = (*largest.inputs, *fed)
    return replace(largest, operators=tuple(operators), values=values, inputs=inputs, formulas=fed)


def _marked(value: Value, decode: Value, samples: list[Value]) -> Value:
    if len({len(sample.shape) for sample in samples}) > 1:
        raise InputError(f"the number of dims of {value.name!r} changes with the prompt's length")
    varying = tuple(
        (dim, size)
        for dim, size in enumerate(decode.shape)
        if any(sample.shape[dim] != size for sample in samples)
    )
    is_fixed = all(sample.integers == value.integers for sample in samples) and not varying
    return replace(value, varying=varying, integers=value.integers if is_fixed else None)


def _linear(samples: Mapping[Lengths, Value], prompt: int, context: int) -> Formula | None:
    """The formula through three extremes, if all samples are known and agree with it."""
    first = samples[Lengths(1, 0)]
    if first.dtype not in ("int32", "int64") or any(
        sample.integers is None or sample.shape != first.shape for sample in samples.values()
    ):
        return None
    at = {lengths: np.array(sample.integers, np.int64) for lengths, sample in samples.items()}
    start = at[Lengths(1, 0)]
    per_new = (at[Lengths(prompt, 0)] - start) // max(1, prompt - 1)
    per_past = (at[Lengths(1, context - 1)] - start) // (context - 1)
    formula = Formula(*(tuple(terms.tolist()) for terms in (start - per_new, per_new, per_past)))
    fits = all(formula.at(*lengths) == sample.integers for lengths, sample in samples.items())
    return formula if fits else None
