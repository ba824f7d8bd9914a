"""A whole model's reshard as users write it: arrays, and ordered rules on their names."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import Field

from shardplan.formats.array_schema import Dtype, cluster_for
from shardplan.formats.cluster import ClusterSchema, build_cluster
from shardplan.formats.quantities import Bytes
from shardplan.formats.schema import Schema, validate
from shardplan.formats.shardings import MeshSchema, Spec, as_layout, is_layout
from shardplan.formats.trees import flatten
from shardplan.model.errors import InputError, located, some_of
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.layouts.layout import Layout, Mesh
from shardplan.model.weight_sync.arrays import Output, Tiled
from shardplan.model.weight_sync.bundling import NamedOutput, bundles
from shardplan.model.weight_sync.changes import AnyEntry, Change, Entry
from shardplan.model.weight_sync.operations import Traced
from shardplan.model.weight_sync.patches import identity
from shardplan.model.weight_sync.problem import SyncProblem
from shardplan.model.weight_sync.transform import transformed
from shardplan.planners.weight_sync.parameters import Parameter, read_parameters
from shardplan.planners.weight_sync.transform_schema import (
    QuantizeSchema,
    TransformSchema,
    as_transform,
)

MAX_WILDCARDS = 4

T = TypeVar("T")


class _RulesSchema(MeshSchema):
    rules: dict[str, Spec]


class _ModelSchema(Schema):
    arrays: Any
    dtype: Dtype = "float32"
    source: Any = None
    target: Any
    rename: dict[str, str] = Field(default_factory=dict)
    cast: dict[str, Dtype] = Field(default_factory=dict)
    transform: list[TransformSchema] = Field(default_factory=list)
    quantize: dict[str, QuantizeSchema] = Field(default_factory=dict)
    donate: bool = False
    preallocated: bool = False
    spare: Bytes | None = None
    cluster: ClusterSchema | None = None


class _Rules(Generic[T]):
    """Values by name pattern, where the first pattern that matches decides."""

    def __init__(
        self,
        title: str,
        values: Mapping[str, T],
        matches: Callable[[str, str], object] = fnmatchcase,
    ) -> None:
        self._title, self._values, self._matches = title, values, matches
        self._unused = dict.fromkeys(values)

    def find(self, name: str) -> tuple[str, T] | None:
        for pattern, value in self._values.items():
            if pattern == name or self._matches(name, pattern):
                self._unused.pop(pattern, None)
                return pattern, value
        return None

    def notes(self) -> list[str]:
        return [
            f"the {self._title} rule {pattern!r} applies to no array" for pattern in self._unused
        ]


def is_model(document: object) -> bool:
    """Whether a reshard problem's content lists many arrays."""
    return isinstance(document, Mapping) and "arrays" in map(str.lower, map(str, document))


def decode_model(
    document: Mapping[str, Any], folder: Path, cluster: Cluster | None, dims: Mapping[str, int]
) -> tuple[SyncProblem, list[str]]:
    """The problem and notes for the user. File names in the document start from `folder`."""
    schema = validate(_ModelSchema, dict(document))
    with located("arrays"):
        parameters = read_parameters(schema.arrays, folder, schema.dtype, dims)
    carried = {name: parameter.sharding for name, parameter in parameters.items()}
    sources, source_notes = _layouts("source", schema.source, carried)
    made, unread = _transformed(schema, parameters)
    carried = {name: carried.get(name) for name in (*unread, *made)}
    targets, target_notes = _layouts("target", schema.target, carried)
    arrays, rule_notes = _entries(schema, parameters, sources, targets, made)
    if cluster is None:
        layouts = {*sources.values(), *targets.values()}
        cluster = build_cluster(schema.cluster) if schema.cluster else cluster_for(*layouts)
    problem = SyncProblem(tuple(arrays), cluster, schema.donate, schema.preallocated, schema.spare)
    notes = [*source_notes, *target_notes, *rule_notes]
    return problem, notes


def _transformed(
    schema: _ModelSchema, parameters: Mapping[str, Parameter]
) -> tuple[dict[str, Traced], list[str]]:
    """What `transform` makes, and the names that pass through. Sources are numbered in order."""
    if not schema.transform:
        return {}, list(parameters)
    arrays = {}
    for number, (name, (shape, dtype, _)) in enumerate(parameters.items()):
        if min(shape, default=0) < 0:
            raise InputError(f"{name}: the shape {list(shape)} has a negative size")
        arrays[name] = Traced(shape, dtype, identity(number, shape))
    return transformed(list(map(as_transform, schema.transform)), arrays)


def _entries(
    schema: _ModelSchema,
    parameters: Mapping[str, Parameter],
    sources: Mapping[str, Layout],
    targets: Mapping[str, Layout],
    made: Mapping[str, Traced],
) -> tuple[list[AnyEntry], list[str]]:
    """The arrays that only move, then the bundles; and notes on the rules."""
    casts, renames = _Rules("cast", schema.cast), _Rules("rename", schema.rename, _wildcard_match)
    quantizers = _Rules("quantize", schema.quantize)
    numbers = {name: number for number, name in enumerate(parameters)}
    entries, outputs, destroyed = list[Entry](), list[NamedOutput](), list[str]()
    for name, layout in targets.items():
        shape, dtype, _ = made[name] if name in made else parameters[name]
        cast, rename, quantizer = casts.find(name), renames.find(name), quantizers.find(name)
        new_dtype = cast[1] if cast else dtype
        new_name = _renamed(name, *rename) if rename else name
        if _destroys_values(dtype, new_dtype):
            destroyed.append(name)
        if name not in made and not quantizer:
            entries.append(
                Entry(name, new_name, Change(shape, dtype, sources[name], layout, new_dtype))
            )
            continue
        patches = made[name].patches if name in made else identity(numbers[name], shape)
        with located(name):
            quantization = quantizer[1].quantization(shape) if quantizer else None
        output = Output(shape, dtype, layout, tuple(patches), new_dtype, quantization)
        outputs.append(NamedOutput(new_name, quantizer and new_name + quantizer[1].suffix, output))
    plain = {entry.name for entry in entries}
    read = {
        numbers[name]: (name, Tiled(shape, dtype, sources[name]))
        for name, (shape, dtype, _) in parameters.items()
        if name not in plain
    }
    notes = [*casts.notes(), *quantizers.notes(), *renames.notes()]
    if destroyed:
        notes.append(
            f"the cast of {some_of(destroyed, 5)} has no scale, so it may turn small values into 0 "
            "and large ones into NaN or garbage; `quantize` scales them first"
        )
    return [*entries, *bundles(read, outputs)], notes


def _destroys_values(dtype: str, cast: str) -> bool:
    """Whether a float becomes an integer or another 8-bit float."""
    return "float" in dtype and cast != dtype and cast.startswith(("int", "uint", "float8"))


def _layouts(
    end: str, given: Any, carried: Mapping[str, Any]
) -> tuple[dict[str, Layout], list[str]]:
    """From rules, one layout for all, a container of layouts, or the arrays' own shardings."""
    with located(end):
        if isinstance(given, Mapping) and "rules" in map(str.lower, map(str, given)):
            return _by_rules(end, validate(_RulesSchema, dict(given)), list(carried))
        shardings = {name: given or sharding for name, sharding in carried.items()}
        if not is_layout(given):
            shardings = flatten(given, is_layout)
        if missing := [name for name in carried if shardings.get(name) is None]:
            raise InputError(f"no layout is given for {some_of(missing)}")
        return {name: as_layout(shardings[name]) for name in carried}, []


def _by_rules(
    end: str, schema: _RulesSchema, names: list[str]
) -> tuple[dict[str, Layout], list[str]]:
    mesh, layouts = Mesh(schema.mesh, schema.devices), {}
    for pattern, spec in schema.rules.items():
        with located(f"rule {pattern!r}"):
            layouts[pattern] = Layout(mesh, spec, nested=schema.nested)
    rules = _Rules(end, layouts)
    found = {name: rules.find(name) for name in names}
    notes = rules.notes()
    if unmatched := [name for name, rule in found.items() if rule is None]:
        notes.append(f"no {end} rule matches {some_of(unmatched, 5)}; taken as replicated")
    return {name: rule[1] if rule else Layout(mesh) for name, rule in found.items()}, notes


def _wildcard_match(name: str, pattern: str) -> re.Match[str] | None:
    if pattern.count("*") > MAX_WILDCARDS:
        raise InputError(f"rename: {pattern!r} has more than {MAX_WILDCARDS} wildcards")
    return re.fullmatch("(.*?)".join(map(re.escape, pattern.split("*"))), name, re.DOTALL)


def _renamed(name: str, pattern: str, replacement: str) -> str:
    """Each `*` of the replacement stands for what the pattern's `*` in the same place matched."""
    if replacement.count("*") > pattern.count("*"):
        raise InputError(f"rename: {replacement!r} has more wildcards than {pattern!r}")
    match = _wildcard_match(name, pattern)
    matched = iter(match.groups() if match else ())
    return re.sub(r"\*", lambda star: next(matched), replacement)
