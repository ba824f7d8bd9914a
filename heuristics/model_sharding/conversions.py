"""Chooses the steps between a tensor's tilings, by the reshard planner's shortest paths."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial

from shardplan.heuristics.reshard.all_pairs import AllPairsPaths, StepPath
from shardplan.model.layouts.boxes import Shape
from shardplan.model.model_sharding.options import Demand, Options
from shardplan.model.model_sharding.problem import Conversion, ModelShardingPlan
from shardplan.model.model_sharding.strategies import Strategy
from shardplan.model.model_sharding.tiling import Tiling, serving_all, summed, to_layout
from shardplan.model.operators.graph import Value


class Converter:
    """Finds each route on one mesh once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._router = cache(partial(AllPairsPaths, options.costs, options.mesh))
        self._route = cache(self._find_route)

    def price(self, value: Value, source: Tiling, target: Tiling) -> Demand:
        route = self._route(value.timed.shape, value.bits, source, target)
        return Demand(route.seconds, self._options.conversion_bytes(value, source, route.steps))

    def plan(
        self,
        strategies: Sequence[Strategy],
        origins: Mapping[str, Tiling],
        held: Mapping[str, Tiling],
    ) -> ModelShardingPlan:
        """The plan that brings each tensor into its `held` tiling by the fastest steps."""
        options, conversions = self._options, {}
        resident = _resident_caches(options, strategies)
        origins, held = {**origins, **resident}, {**held, **resident}
        for name in options.flow.presents:
            written = options.source(options.flow.tensors[name], strategies, origins)
            held[name] = serving_all((summed(written), held[name]))
        for name, tensor in options.flow.tensors.items():
            if (source := options.source(tensor, strategies, origins)) != held[name]:
                value = tensor.value.timed
                route = self._route(value.shape, value.bits, source, held[name])
                conversions[name] = Conversion(held[name], route.steps)
        fusions = {
            task: fusion
            for task, strategy in enumerate(strategies)
            if (fusion := options.fusion(task, strategy))
        }
        return ModelShardingPlan(options.mesh, tuple(strategies), origins, conversions, fusions)

    def _find_route(self, shape: Shape, bits: int, source: Tiling, target: Tiling) -> StepPath:
        ends = (to_layout(tiling, len(shape), self._options.mesh) for tiling in (source, target))
        return self._router(shape, bits // 8).route(*ends)


def _resident_caches(options: Options, strategies: Sequence[Strategy]) -> dict[str, Tiling]:
    """Each growing past in the tiles that are read. It then lies as its present does."""
    return {
        past.value.name: serving_all(
            tuple(strategies[task].inputs[at] for task, at in past.readers)
        )
        for past in options.flow.inputs
        if past.value.varying and past.readers and past.value.name in options.flow.graph.caches
    }


converter = lru_cache(maxsize=32)(Converter)
"""The converter that the heuristics and solvers share for one mesh of one problem."""
