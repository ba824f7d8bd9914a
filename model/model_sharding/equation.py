"""The notation in which a rule says how an operator can be split. It extends einsum's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardplan.model.errors import InputError
from shardplan.model.layouts.boxes import Shape

_TERM = r"(?:[a-zA-Z_]|\([a-zA-Z]+\)|\.\.\.)*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)->({_TERM}(?:,{_TERM})*)(?:;([a-zA-Z]):(\d+))?")
_DIM = re.compile(r"\.\.\.|\(\w+\)|\w")

Term = tuple[tuple[str, ...], ...]
"""For each dim of an operand, the labels that make it up, major first."""


@dataclass(frozen=True)
class Equation:
    """Which dims of an operator's inputs and outputs are split together.

    Attributes
    ----------
    groups
        For a label that may only be cut between groups, the number of groups.
    """

    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]
    groups: tuple[tuple[str, int], ...] = ()

    @classmethod
    def parse(cls, text: str, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> "Equation":
        """Reads text such as `...mk,...kn->...mn` for operands of the given shapes.

        - Dims with one letter are cut into equally many parts. `_` stays whole, and so do the
          dims and operands that are left out at the end.
        - `...` stands for the remaining dims, matched from the right as in broadcasting.
        - A letter that an output lacks is summed over, so splitting it leaves a partial sum.
        - `(ab)` is one dim that merges `a` and `b`, and `;c:4` says that `c` has 4 groups.
        """
        if not (match := _EQUATION.fullmatch(text.replace(" ", ""))):
            raise InputError(f"{text!r} is not an equation such as '...mk,...kn->...mn'")
        left, right, label, num_groups = match.groups()
        return cls(
            tuple(map(_without_broadcast_dims, _terms(left, inputs), inputs)),
            tuple(_terms(right, outputs)),
            ((label, int(num_groups)),) if label else (),
        )

    @property
    def labels(self) -> list[str]:
        """Everything that can be split, in the order of the outputs' dims and then the inputs'."""
        terms = (*self.outputs, *self.inputs)
        return list(dict.fromkeys(label for term in terms for dim in term for label in dim))

    @property
    def sums(self) -> bool:
        """Whether some split leaves a partial sum."""
        return any(find(label, term) is None for label in self.labels for term in self.outputs)

    def allows(self, parts: Mapping[str, int], shapes: Sequence[Shape]) -> bool:
        """Whether the labels can be cut into these numbers of parts, given every operand's shape.

        The minor label of a merged dim gives contiguous tiles only once the major ones are used up.
        """
        dims = [
            (labels, size)
            for term, shape in zip((*self.inputs, *self.outputs), shapes, strict=True)
            for labels, size in zip(term, shape, strict=True)
        ]
        sizes = {labels[0]: size for labels, size in dims if len(labels) == 1}
        return all(groups % parts.get(label, 1) == 0 for label, groups in self.groups) and all(
            parts.get(major) == sizes.get(major, 0)
            for labels, _ in dims
            for place, minor in enumerate(labels)
            if minor in parts
            for major in labels[:place]
        )


def find(label: str, term: Term) -> int | None:
    """The dim that carries a label."""
    return next((dim for dim, labels in enumerate(term) if label in labels), None)


def _terms(side: str, shapes: Sequence[Shape]) -> Iterator[Term]:
    texts = side.split(",")
    for position, shape in enumerate(shapes):
        yield _term(texts[position] if position < len(texts) else "", len(shape))


def _term(text: str, rank: int) -> Term:
    tokens = _DIM.findall(text)
    dims = [tuple(token.strip("(_)")) for token in tokens if token != "..."]
    spare = rank - len(dims)
    labels = [label for dim in dims for label in dim]
    if tokens.count("...") > 1 or len(set(labels)) < len(labels):
        raise InputError(f"the term {text!r} repeats a label")
    if "..." in tokens:
        at = tokens.index("...")
        dims[at:at] = [(str(place),) for place in range(-spare, 0)]
        return tuple(dims[len(dims) - rank :])
    if spare < 0 < rank:
        raise InputError(f"the term {text!r} has more dims than its operand, which has {rank}")
    return (*dims[:rank], *[()] * spare)


def _without_broadcast_dims(term: Term, shape: Shape) -> Term:
    return tuple(() if size == 1 else labels for labels, size in zip(term, shape, strict=True))
