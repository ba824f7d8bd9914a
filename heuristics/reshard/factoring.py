"""Chooses the factors that carry out a move from some tile counts to others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import islice

from shardplan.heuristics.reshard.factors import (
    Factor,
    FactoredLayout,
    Factors,
    TileCounts,
    extended,
    pooled,
    size_of,
    unused,
    without,
)
from shardplan.model.reshard.steps import StepKind

Dims = tuple[Factors, ...]


@dataclass(frozen=True)
class Factoring:
    """The ways to factor a list of devices.

    Attributes
    ----------
    cuts
        The strides at which a factor may start or end. The last is the number of devices.
    goal
        Choices that lead towards this layout come first.
    choices
        How many choices each move has, or None for all.
    """

    cuts: tuple[int, ...]
    goal: FactoredLayout | None = None
    choices: int | None = None

    def outcomes(
        self, factored: FactoredLayout, kind: StepKind, counts: TileCounts
    ) -> dict[FactoredLayout, Factors]:
        """The layouts with these counts that a step reaches, each with its groups' factors."""
        return _outcomes(self, factored, kind, counts)

    def sets(self, size: int, above: int = 0) -> Iterator[Factors]:
        """Every set of factors that has this size, among those further out than stride `above`."""
        if size == 1:
            yield ()
        for factor in self._inside:
            if factor.stride > above and factor.stride % max(above, 1) == size % factor.size == 0:
                yield from ((*rest, factor) for rest in self.sets(size // factor.size, factor.end))

    def take(self, factors: Factors, size: int) -> tuple[Factors, Factors] | None:
        """Divides a dim's factors into major ones and a minor part of `size`, if they allow it."""
        if size <= 1:
            return factors, ()
        rest, minor = factors[:-1], factors[-1]
        if size % minor.size == 0:
            divided = self.take(rest, size // minor.size)
            return divided and (divided[0], (*divided[1], minor))
        part = Factor(minor.stride, size)
        if minor.size % size or part.end not in self.cuts:
            return None
        return (*rest, Factor(part.end, minor.size // size)), (part,)

    def place(
        self, dims: Dims, counts: TileCounts, pool: Factors
    ) -> Iterator[tuple[Dims, Factors]]:
        """The ways to fill each dim up to its count from a pool, and what is left of the pool."""
        options = []
        for dim, factors in enumerate(dims):
            if (size := size_of(factors)) < counts[dim]:
                parts = (p for p in self._parts(pool) if counts[dim] % (size * p.size) == 0)
                options.append(sorted((self._rank(part, dim, size), dim, part) for part in parts))
        if not options:
            yield dims, pool
        for _, dim, part in min(options, default=[]):
            longer = (*dims[:dim], extended(dims[dim], part), *dims[dim + 1 :])
            yield from self.place(longer, counts, without(pool, part))

    def _parts(self, pool: Factors) -> list[Factor]:
        return [part for factor in pool for part in self._inside[factor]]

    def _rank(self, part: Factor, dim: int, size: int) -> tuple[int, ...]:
        """First what the goal has in this place, then what it has early, then inner factors."""
        place = self._places.get(part)
        if place is None:
            return 2, 0, -part.size, part.stride
        return int(place != (dim, size)), place[1], -part.size, part.stride

    @cached_property
    def _inside(self) -> dict[Factor, list[Factor]]:
        every = [Factor(a, b // a) for a in self.cuts for b in self.cuts if a < b and b % a == 0]
        return {factor: list(filter(factor.contains, every)) for factor in every}

    @cached_property
    def _places(self) -> dict[Factor, tuple[int, int]]:
        """For each factor that the goal uses, its dim and the size of the factors before it."""
        return {
            part: (dim, size_of(factors[:depth]) * factor.end // part.end)
            for dim, factors in enumerate(self.goal.dims if self.goal else ())
            for depth, factor in enumerate(factors)
            for part in self._inside[factor]
        }


@lru_cache(maxsize=2**16)
def _outcomes(
    rules: Factoring, factored: FactoredLayout, kind: StepKind, counts: TileCounts
) -> dict[FactoredLayout, Factors]:
    dims: Dims = ()
    freed: Factors = ()
    for factors, count in zip(factored.dims, counts, strict=False):
        divided = rules.take(factors, size_of(factors) // count)
        if divided is None:
            return {}
        dims, freed = (*dims, divided[0]), pooled(freed + divided[1])
    if not kind.reduces:
        pool = unused(factored.factors, rules.cuts[-1]) if kind is StepKind.SLICE else freed
        placed = islice(rules.place(dims, counts, pool), rules.choices)
        return {FactoredLayout(filled, factored.pending): freed for filled, _ in placed}
    # An all-reduce places the factors that it sums over in a dim that does not exist.
    summed = size_of(factored.pending) // counts[-1] if kind is StepKind.ALL_REDUCE else 1
    placed = islice(
        rules.place((*dims, ()), (*counts[:-1], summed), factored.pending), rules.choices
    )
    return {
        FactoredLayout(filled[:-1], left): reduce(without, left, factored.pending)
        for filled, left in placed
    }
