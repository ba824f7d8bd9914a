"""Searches every mesh shape. The bound is the least of theirs, and the plan the best."""

import math
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

from shardplan.heuristics.model_sharding.memory_prices import PriceSearch
from shardplan.heuristics.model_sharding.pairwise import Pairwise
from shardplan.model.model_sharding import evaluate as model_evaluate
from shardplan.model.model_sharding.bounds import least_seconds
from shardplan.model.model_sharding.options import Options
from shardplan.model.model_sharding.problem import ModelShardingPlan, ModelShardingProblem
from shardplan.model.result import OPTIMALITY_TOLERANCE, Limits, Progress
from shardplan.model.sharding.evaluate import evaluate
from shardplan.model.sharding.problem import Choice, ShardingProblem
from shardplan.model.units import format_bytes
from shardplan.solvers.core.search import Constraint, Search
from shardplan.solvers.sharding.planner import PLANNER

ModelSearch = Search[ModelShardingProblem, ModelShardingPlan]

_PRICES = "memory-prices"
_TICKS = 1e11
"""Whole ticks in a mesh's bound, so many that rounding stays below the optimality tolerance."""


def search_meshes(search: ModelSearch, method: str, gap: float = OPTIMALITY_TOLERANCE) -> None:
    """Prices memory on each mesh, then hands those that leave more than `gap` to `method`."""
    meshes = _price_meshes(search)
    for _ in range(2):  # The second round gets the time that settled meshes left over.
        left = sorted(
            (candidate for candidate in meshes if not candidate.is_settled(gap)),
            key=lambda candidate: candidate.bound,
        )
        for done, mesh in enumerate(left):
            mesh.solve(method, gap, share=1 / (len(left) - done))
    if all(mesh.bound == math.inf for mesh in meshes):
        search.refute(_shortfall(search, min(mesh.overflow for mesh in meshes)))


def priced_plan(problem: ModelShardingProblem, limits: Limits) -> ModelShardingPlan | None:
    """The best plan that prices on memory give, with no solver to follow."""
    search = Search(problem, model_evaluate.evaluate, limits)
    _price_meshes(search)
    return search.plan


def _price_meshes(search: ModelSearch) -> list["_MeshSearch"]:
    meshes: list[_MeshSearch] = []
    for options in search.problem.options.values():
        meshes.append(_MeshSearch(search, options, peers=meshes))
    # The mesh of the best baseline is likely to give a plan that rules out the others early.
    meshes.sort(
        key=lambda candidate: not (search.plan and search.plan.mesh == candidate.options.mesh)
    )
    for mesh in meshes:
        mesh.raise_bound()
    for mesh in sorted(meshes, key=lambda candidate: candidate.bound):
        mesh.fill_memory()
    return meshes


class _MeshSearch:
    """The search on one mesh, whose `bound` is infinite once no plan fits it."""

    def __init__(self, search: ModelSearch, options: Options, peers: list["_MeshSearch"]) -> None:
        self.search, self.options, self._peers = search, options, peers
        self.bound, self.overflow = least_seconds(options), 0.0

    @cached_property
    def pairwise(self) -> Pairwise:
        return Pairwise(self.search.problem, self.options)

    @cached_property
    def prices(self) -> PriceSearch:
        return PriceSearch(self.pairwise.problem)

    def is_settled(self, gap: float = OPTIMALITY_TOLERANCE) -> bool:
        """Whether the time is up, or no plan here can beat the best one by more than `gap`."""
        return not self.search.remaining or self.bound >= self.search.cost * (1 - gap)

    def prove(self, bound: float) -> None:
        self.bound = max(self.bound, bound)
        if (least := min(self.search.cost, *(peer.bound for peer in self._peers))) < math.inf:
            self.search.prove(least)

    def raise_bound(self) -> None:
        if not self.is_settled():
            self.prices.raise_bound(stop=self._note_prices)
            self._note_prices()
            self._offer_priced()

    def fill_memory(self) -> None:
        if not self.is_settled():
            self.prices.fill_memory(stop=self.is_settled)
            self._offer_priced()

    def solve(self, method: str, gap: float, share: float) -> None:
        """Runs one of the sharding planner's methods on the problem with all layers written out."""
        if self.is_settled(gap):
            return
        inner = _UnrolledSearch(self, gap, share)
        if self.prices.best is not None:
            inner.offer(tuple(self.prices.best.tolist()), _PRICES)
        best = self.search.plan
        if best and best.mesh == self.options.mesh and (choice := self.pairwise.encode(best)):
            inner.offer(choice, str(self.search.method))
        PLANNER.strategies[method](inner)
        if inner.refutation:
            self.prove(math.inf)

    def _note_prices(self) -> bool:
        self.overflow = self.prices.overflow
        self.prove(math.inf if self.overflow else self.prices.bound)
        return self.is_settled()

    def _offer_priced(self) -> None:
        if self.prices.best is not None and self.prices.cost < self.search.cost:
            self.search.offer(self.pairwise.decode(self.prices.best), _PRICES)


class _UnrolledSearch(Search[ShardingProblem, Choice]):
    """Passes its plans and bounds on to the mesh, and ends once the mesh is settled."""

    def __init__(self, mesh: _MeshSearch, gap: float, share: float) -> None:
        self._mesh, self._gap, self._tick = mesh, gap, (mesh.bound or 1e-6) / _TICKS
        problem = mesh.pairwise.problem.unrolled(self._tick)
        constraints = [self._translated(rule) for rule in mesh.search.constraints]
        super().__init__(problem, evaluate, mesh.search.share(share), constraints, self._pass_on)

    @property
    def finished(self) -> bool:
        return super().finished or self._mesh.is_settled(self._gap)

    def _pass_on(self, progress: Progress) -> None:
        mesh = self._mesh
        if self.plan and self.cost * self._tick < mesh.search.cost * (1 - OPTIMALITY_TOLERANCE / 4):
            mesh.search.offer(mesh.pairwise.decode(self.plan), str(self.method))
        mesh.prove(self.bound * self._tick)

    def _translated(
        self, rule: Constraint[ModelShardingProblem, ModelShardingPlan]
    ) -> Constraint[ShardingProblem, Choice]:
        pairwise, model, post = self._mesh.pairwise, self._mesh.search.problem, rule.post

        def holds(problem: ShardingProblem, choice: Choice) -> bool:
            return rule.holds(model, pairwise.decode(choice))

        def post_by_name(native: Any, picks: Mapping[Hashable, Any]) -> object:
            named = {key: picks[option] for key, option in pairwise.decisions().items()}
            return post and post(native, named)

        return Constraint(holds, post_by_name if post else None, rule.name)


def _shortfall(search: ModelSearch, overflow: float) -> str:
    if not overflow:
        return "on no mesh does a plan fit the memory and keep every rule"
    capacity = format_bytes(search.problem.capacity or 0)
    return f"on any mesh, a device needs at least {format_bytes(overflow)} more than {capacity}"
