"""The entries of a `transform`: which arrays each reads by name, and which it makes of them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from shardplan.model.errors import InputError, located
from shardplan.model.layouts.boxes import Shape
from shardplan.model.weight_sync.changes import MAX_ARRAYS
from shardplan.model.weight_sync.operations import (
    Operation,
    Traced,
    concatenated,
    stacked,
    unstacked,
)

_INDEX = re.compile(r"\{(\w+)\}")

Indices = tuple[tuple[str, int], ...]
"""The values of some indices, by their names."""


class Part(NamedTuple):
    """The arrays that match `pattern`, stacked, after `steps`."""

    pattern: str
    steps: Sequence[Operation]


class Transform(NamedTuple):
    """One entry. `concat` is a dim and a number of shards. Without `to`, it drops what it reads."""

    parts: Sequence[Part]
    concat: tuple[int, int] | None
    steps: Sequence[Operation]
    to: str | None


def transformed(
    entries: Sequence[Transform], arrays: Mapping[str, Traced]
) -> tuple[dict[str, Traced], list[str]]:
    """The entries' results by name, and the names of the arrays that no entry reads."""
    made: dict[str, Traced] = {}
    unread = dict.fromkeys(arrays)
    for number, entry in enumerate(entries):
        with located(f"transform[{number}]"):
            matches = [_matches(part.pattern, arrays) for part in entry.parts]
            for name in (name for found in matches for name in found):
                unread.pop(name, None)
            for name, array in _results(entry, matches, arrays):
                if name in made:
                    raise InputError(f"the name {name!r} is made twice")
                made[name] = array
                _check_number(len(made))
    if taken := [name for name in made if name in unread]:
        raise InputError(f"transform: the name {taken[0]!r} is made twice: an unread array has it")
    return made, list(unread)


def _matches(pattern: str, arrays: Mapping[str, Traced]) -> dict[str, dict[str, int]]:
    """By the name of each array that fits the pattern, the values of its indices."""
    indices = _INDEX.findall(pattern)
    if len(set(indices)) < len(indices):
        raise InputError(f"{pattern!r} has an index twice")
    regex = re.compile("([0-9]{1,18})".join(map(re.escape, _INDEX.split(pattern)[::2])))
    candidates = arrays if indices else arrays.keys() & {pattern}
    found = {
        match[0]: dict(zip(indices, map(int, match.groups()), strict=True))
        for match in filter(None, map(regex.fullmatch, candidates))
    }
    if not found:
        hint = "; names are literal, and {x} stands for a number" if "*" in pattern else ""
        raise InputError(f"{pattern!r} matches no array{hint}")
    return found


def _results(
    entry: Transform, matches: Sequence[Mapping[str, dict[str, int]]], arrays: Mapping[str, Traced]
) -> Iterator[tuple[str, Traced]]:
    if entry.to is None:
        return
    if len(entry.parts) > 1 and entry.concat is None:
        raise InputError("several parts need `concat`")
    kept = list(dict.fromkeys(_INDEX.findall(entry.to)))
    parts = [
        _read(part, found, kept, arrays) for part, found in zip(entry.parts, matches, strict=True)
    ]
    for part, read in zip(entry.parts, parts, strict=True):
        if odd := read.keys() ^ parts[0].keys():
            raise InputError(
                f"the indices of {entry.parts[0].pattern!r} and {part.pattern!r} differ: "
                f"only one has {dict(max(odd))}"
            )
    for shared, array in parts[0].items():
        if entry.concat:
            with located("concat"):
                array = concatenated([read[shared] for read in parts], *entry.concat)
        array = _after(entry.steps, array)
        new = [index for index in kept if index not in dict(shared)]
        if len(new) > len(array.shape):
            raise InputError(f"{entry.to!r} unstacks more dims than {list(array.shape)} has")
        _check_number(math.prod(array.shape[: len(new)]))
        for place, result in unstacked(array, len(new)).items():
            yield _filled(entry.to, dict((*shared, *zip(new, place, strict=True)))), result


def _read(
    part: Part, found: Mapping[str, dict[str, int]], kept: list[str], arrays: Mapping[str, Traced]
) -> dict[Indices, Traced]:
    """For each value of the `kept` indices, the arrays stacked along the other indices."""
    others = [index for index in _INDEX.findall(part.pattern) if index not in kept]
    groups: dict[Indices, dict[Shape, Traced]] = defaultdict(dict)
    for name, values in found.items():
        group = groups[tuple((index, values[index]) for index in kept if index in values)]
        place = tuple(values[index] for index in others)
        if place in group:
            raise InputError(f"{name!r} has the same indices as another array")
        group[place] = arrays[name]
    results = {}
    with located(repr(part.pattern)):
        for shared, group in groups.items():
            counts = tuple(max(values) + 1 for values in zip(*group, strict=True))
            if len(group) < math.prod(counts):
                places = product(*(range(min(count, len(group) + 1)) for count in counts))
                gap = next(place for place in places if place not in group)
                name = _filled(part.pattern, dict((*shared, *zip(others, gap, strict=True))))
                raise InputError(f"there is a gap in the stacked indices: {name!r} is missing")
            results[shared] = _after(part.steps, stacked(group, counts))
    return results


def _after(steps: Sequence[Operation], array: Traced) -> Traced:
    for number, step in enumerate(steps):
        with located(f"steps[{number}]"):
            array = step(array)
    return array


def _filled(pattern: str, values: Mapping[str, int]) -> str:
    return _INDEX.sub(lambda index: str(values[index[1]]), pattern)


def _check_number(count: int) -> None:
    if count > MAX_ARRAYS:
        raise InputError(f"it makes more than {MAX_ARRAYS:,} arrays")
