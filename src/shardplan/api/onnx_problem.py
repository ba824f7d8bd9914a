"""Builds a placement problem from an ONNX model and what was measured about it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardplan.api.generation import generation_details
from shardplan.api.placement_inputs import PlacementResult
from shardplan.api.shape_sets import ShapeOptions, shape_sets
from shardplan.formats.files import StrPath, reading
from shardplan.formats.onnx.decoder import Decoder, find_decoder
from shardplan.formats.onnx.graph import convert, shape_difference
from shardplan.formats.onnx.measurements import match_charges, match_times
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.profile import Profile, read_profile
from shardplan.formats.onnx.shapes import infer_shapes
from shardplan.formats.onnx.stats import read_stats
from shardplan.model.cluster import Cluster
from shardplan.model.errors import InputError, some_of
from shardplan.model.graph import Graph
from shardplan.model.placement.build import Case, MeasuredTimes, from_cases, with_accounting
from shardplan.model.placement.generation import DECODE
from shardplan.model.placement.problem import PlacementProblem
from shardplan.model.result import Source
from shardplan.model.units import format_bytes
from shardplan.model.work import unpriced_operators


class OnnxProblem:
    """A model's `problem`, and what the model adds to a result for it."""

    def __init__(
        self,
        path: Path,
        cluster: Cluster,
        options: ShapeOptions,
        stats: StrPath | None = None,
        profiles: Sequence[StrPath] = (),
    ) -> None:
        self._model, self._cluster, self._options = OnnxModel(path), cluster, options
        self._decoder = find_decoder(self._model)
        self._sets = shape_sets(options, self._model, self._decoder)
        self._notes: list[str] = []
        self._charges = None if stats is None else self._read_charges(Path(stats))
        self._profiles: dict[str, Profile] = {}
        self._cases = self._read_cases([Path(file) for file in profiles])
        self.problem = from_cases(self._cases, cluster)
        if self._charges is not None:
            self._notes += _hidden_weights(self.problem, self._charges)
            self.problem = with_accounting(self.problem, self._charges)

    def completed(self, result: PlacementResult, source: Source) -> PlacementResult:
        """The result with its source, its notes on the model, and a decoder's figures."""
        options, notes = self._options, list(self._notes)
        unpriced = unpriced_operators(self._cases[0].graph)
        details: dict[str, Any] = {"fallback_operators": unpriced}
        settings = {}
        if unpriced:
            notes.append(
                f"priced by a fallback of one operation per element: {', '.join(unpriced)}"
            )
        if decoder := self._decoder:
            notes += self._context_notes(decoder)
        if decoder and options.context:
            settings = {"context": options.context, "shared_cache": options.shared_cache}
            longer = self._one_token_longer(decoder, options.context)
            details |= generation_details(result, longer, decoder, self._sets[0], options.context)
        source = replace(source, dims=dict(self._sets[0].dims), settings=settings)
        return replace(result, source=source, details=details, notes=(*notes, *result.notes))

    def _read_charges(self, stats: Path) -> Mapping[str, int]:
        charges, unmatched = match_charges(self._model, read_stats(stats))
        self._notes += unmatched
        if len(self._sets) > 1:
            self._notes.append("the statistics count activations at the recorded shapes only")
        return charges

    def _read_cases(self, files: list[Path]) -> list[Case]:
        """Gives each shape set the profiles that were recorded at its sizes."""
        models = {shapes.name: self._inferred(shapes.dims) for shapes in self._sets}
        measured: dict[str, dict[str, Mapping[str, float]]] = {name: {} for name in models}
        for file in files:
            profile = read_profile(file)
            times = self._times(profile)
            differences = {name: shape_difference(model, profile) for name, model in models.items()}
            if all(differences.values()):
                causes = "; ".join(map(str, list(differences.values())[:2]))
                raise InputError(f"{file}: the profile was recorded at other input sizes: {causes}")
            for name in (name for name, difference in differences.items() if not difference):
                self._profiles[name] = profile
                measured[name] |= times
        if files and (rest := [name for name in models if not measured[name]]):
            self._notes.append(f"timed by the cost model, for want of a profile: {some_of(rest)}")
        return [
            Case(self._graph(models[name], name), measured[name], name, weight)
            for name, weight, _ in self._sets
        ]

    def _times(self, profile: Profile) -> MeasuredTimes:
        times, unmatched = match_times(self._model, profile)
        self._notes += unmatched
        for kind in times.keys() - {device.kind for device in self._cluster.devices}:
            self._notes.append(f"the profile's {kind} times are unused: no device is of that kind")
        return times

    def _inferred(self, dims: Mapping[str, int]) -> OnnxModel:
        model = self._model.copy()
        with reading(model.path):
            infer_shapes(model, dims)
        return model

    def _graph(self, model: OnnxModel, shape_set: str) -> Graph:
        graph = convert(model, self._profiles.get(shape_set))
        return _appending_in_place(graph) if self._options.shared_cache else graph

    def _one_token_longer(self, decoder: Decoder, context: int) -> PlacementProblem:
        model = self._inferred(decoder.step_dims(self._sets[0].dims, 1, context))
        graph = self._graph(model, DECODE)
        cases = [replace(c, graph=graph) if c.name == DECODE else c for c in self._cases]
        problem = from_cases(cases, self._cluster)
        return problem if self._charges is None else with_accounting(problem, self._charges)

    def _context_notes(self, decoder: Decoder) -> list[str]:
        tokens = max(sum(decoder.lengths(shapes.dims)) for shapes in self._sets)
        notes = []
        if not self._options.context:
            notes.append(f"the cache is sized for {tokens:,} tokens; --context plans generation")
        if decoder.max_context and tokens > decoder.max_context:
            notes.append(f"the model's rotary tables end at {decoder.max_context:,} tokens")
        return notes


def _appending_in_place(graph: Graph) -> Graph:
    presents, operators = set(graph.caches.values()), []
    for operator in graph.operators:
        appends = not presents.isdisjoint(operator.writes)
        if appends and operator.op_type != "GroupQueryAttention":
            raise InputError(
                f"--shared-cache needs GroupQueryAttention, but {operator.op_type} node "
                f"{operator.name!r} writes a new cache"
            )
        operators.append(replace(operator, in_place=appends))
    return replace(graph, operators=tuple(operators))


def _hidden_weights(problem: PlacementProblem, charges: Mapping[str, int]) -> list[str]:
    """Warns of nodes that are charged less than their weights, which is what prepacking causes."""
    sizes = problem.workloads[0].sizes
    held = with_accounting(problem, charges).workloads[0].held
    missing = sum(
        int(sizes[index])
        for index, tensor in enumerate(problem.tensors)
        if tensor.resident and sizes[index] > max(2**16, held[list(tensor.readers)].sum())
    )
    if not missing:
        return []
    return [
        f"the statistics leave out at least {format_bytes(missing)} of weights, so the plan may "
        "not fit: record them with prepacking off, as `shardplan profile` does"
    ]
