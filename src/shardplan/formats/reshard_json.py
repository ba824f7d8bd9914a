"""Layouts, steps and one-array reshard problems as plain data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, RootModel

from shardplan.formats.cluster import ClusterSchema, build_cluster, encode_cluster
from shardplan.formats.schema import Schema, validate
from shardplan.model.cluster import Cluster, uniform_cluster
from shardplan.model.errors import InputError
from shardplan.model.reshard.layout import Layout, Mesh
from shardplan.model.reshard.problem import Objective, ReshardProblem
from shardplan.model.reshard.steps import Step, StepKind, Steps

_ANNOTATIONS = frozenset(
    {"id", "note", "url", "symptom", "planner_must", "assumed", "even", "floor_bytes", "outcome"}
    | {"error", "error_message", "replicated_axes", "devices_keeping_source_tile"}
)
_ANNOTATION_PREFIXES = ("xla_", "source_", "target_", "intermediate")
"""With `_ANNOTATIONS`, the keys under which benchmark cases record results. They are not read."""


def _listed(entry: Any) -> Any:
    return [] if entry is None else [entry] if isinstance(entry, str) else entry


Names = Annotated[list[str], BeforeValidator(_listed)]
Dtype = Annotated[str, BeforeValidator(lambda name: str(name).strip().lower())]


class LayoutSchema(Schema):
    mesh: dict[str, PositiveInt]
    devices: list[NonNegativeInt] | None = None
    spec: list[Names] = Field(default_factory=list)
    partial: Names = Field(default_factory=list)
    nested: bool = False

    def layout(self) -> Layout:
        return Layout(Mesh(self.mesh, self.devices), self.spec, self.partial, self.nested)


class StepSchema(Schema):
    kind: StepKind
    layout: LayoutSchema
    groups: list[list[int]] = Field(default_factory=list)
    algorithm: str | None = None
    senders: list[int] = Field(default_factory=list)
    rounds: int = 1


class ProblemSchema(Schema):
    shape: list[NonNegativeInt]
    dtype: Dtype = "float32"
    source: LayoutSchema
    target: LayoutSchema
    cluster: ClusterSchema | None = None
    objective: Annotated[Objective, BeforeValidator(Objective)] = Objective.TIME
    collectives_only: bool = False


@contextmanager
def located(place: str) -> Iterator[None]:
    """Adds the place to the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def encode_layout(layout: Layout) -> dict[str, Any]:
    document = {
        "mesh": dict(layout.mesh.shape),
        "devices": list(layout.mesh.devices),
        "spec": [list(axes) for axes in layout.spec],
    }
    return document | _given(partial=list(layout.partial), nested=layout.nested)


def decode_layout(document: Any) -> Layout:
    return validate(LayoutSchema, document).layout()


def encode_steps(steps: Steps) -> list[dict[str, Any]]:
    return [
        {"kind": step.kind.value, "layout": encode_layout(step.layout)}
        | _given(groups=[list(group) for group in step.groups], algorithm=step.algorithm)
        | _given(senders=list(step.senders), rounds=step.rounds > 1 and step.rounds)
        for step in steps
    ]


def decode_steps(document: Any) -> Steps:
    return tuple(
        Step(
            entry.kind,
            entry.layout.layout(),
            tuple(map(tuple, entry.groups)),
            entry.algorithm,
            tuple(entry.senders),
            entry.rounds,
        )
        for entry in validate(RootModel[list[StepSchema]], document).root
    )


def encode_problem(problem: ReshardProblem) -> dict[str, Any]:
    return {
        "shape": list(problem.shape),
        "dtype": problem.dtype,
        "source": encode_layout(problem.source),
        "target": encode_layout(problem.target),
        "objective": problem.objective.value,
        "collectives_only": problem.collectives_only,
        "cluster": encode_cluster(problem.cluster),
    }


def decode_problem(document: Any, cluster: Cluster | None = None) -> ReshardProblem:
    """`cluster` replaces the document's own. With neither, all links are alike."""
    if isinstance(document, list):
        raise InputError(f"expected one problem, not a list of {len(document)}")
    if isinstance(document, dict):
        document = {key: value for key, value in document.items() if not _is_annotation(key)}
    schema = validate(ProblemSchema, document)
    with located("source"):
        source = schema.source.layout()
    with located("target"):
        target = schema.target.layout()
    if cluster is None:
        cluster = build_cluster(schema.cluster) if schema.cluster else cluster_for(source, target)
    shape, objective = tuple(schema.shape), schema.objective
    return ReshardProblem(
        shape, schema.dtype, source, target, cluster, objective, schema.collectives_only
    )


def cluster_for(*layouts: Layout) -> Cluster:
    """Uniform links between all devices up to the last that the layouts use."""
    return uniform_cluster(1 + max((max(layout.mesh.devices) for layout in layouts), default=0))


def _is_annotation(key: object) -> bool:
    name = str(key).lower()
    return name in _ANNOTATIONS or name.startswith(_ANNOTATION_PREFIXES)


def _given(**values: object) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
