"""A model on one mesh as a problem of nodes and edges, which the sharding solvers take.

Each operator, input and stored weight is a node. A tensor adds two, so that it is converted once
however many operators read it:

    writer or stored weight --(seconds)-- conversion --(same tiles)-- holding --(serves)-- readers

A conversion's options carry the memory that it needs for one step, and a holding's options the
memory of the tiles until the last reader has run.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardplan.heuristics.model_sharding.conversions import converter
from shardplan.heuristics.model_sharding.repeated import OptionCosts, RepeatedProblem
from shardplan.model.arrays import Floats, Ints
from shardplan.model.model_sharding.dataflow import COMPUTE, LiveTensor, step
from shardplan.model.model_sharding.options import Options, anonymous
from shardplan.model.model_sharding.problem import ModelShardingPlan, ModelShardingProblem
from shardplan.model.model_sharding.tiling import PARTIAL, Tiling, can_become, serves, tilings
from shardplan.model.operators.graph import Value

Tilings = tuple[Tiling, ...]


class _Holding(NamedTuple):
    tiling: Tiling
    size: int


class _Conversion(NamedTuple):
    holding: _Holding
    peak: int


class _Kind(NamedTuple):
    """Nodes with the same options: what each option means, and the position of their cost row."""

    meanings: Sequence[Any]
    cost_row: int


class _TensorKind(NamedTuple):
    """The nodes and the positions of the tables that like tensors share."""

    conversion: _Kind
    holding: _Kind
    from_source: int
    to_holding: int
    to_readers: list[int]


class Pairwise:
    """Builds `problem`, and translates between its choices and plans."""

    def __init__(self, model: ModelShardingProblem, options: Options) -> None:
        self.options, flow = options, options.flow
        self._cost_rows: list[OptionCosts] = []
        self._tables: list[Floats] = []
        self._kinds: list[_Kind] = []
        self._intervals: list[tuple[int, int]] = []
        self._edges: list[tuple[int, int, int]] = []
        self._reads: list[tuple[int, int, int]] = []
        self._task_kind, self._origin_kind = cache(self._task_options), cache(self._origin_options)
        self._tensor_kind = cache(self._tensor_options)
        self._task_nodes: list[int] = []
        self._origin_nodes: dict[str, int] = {}
        self._tensor_nodes: dict[str, int] = {}
        self._add_in_run_order()
        edges = np.array(self._edges, np.int64).reshape(-1, 3)
        self.problem = RepeatedProblem(
            self._cost_rows,
            np.array([kind.cost_row for kind in self._kinds]),
            np.array(self._intervals),
            self._tables,
            edges[:, 2],
            edges[:, :2],
            None if model.capacity is None else model.capacity - flow.constant_bytes,
        )

    def decode(self, choice: Sequence[int] | Ints) -> ModelShardingPlan:
        meant = [kind.meanings[pick] for kind, pick in zip(self._kinds, choice, strict=True)]
        return converter(self.options).plan(
            [meant[node] for node in self._task_nodes],
            {name: meant[node] for name, node in self._origin_nodes.items()},
            {name: meant[node].tiling for name, node in self._tensor_nodes.items()},
        )

    def encode(self, plan: ModelShardingPlan) -> tuple[int, ...] | None:
        """The choice with a plan's strategies and tilings, or None if it has pointless ones."""
        meant: dict[int, Any] = dict(zip(self._task_nodes, plan.strategies, strict=True))
        meant |= {node: plan.origins[name] for name, node in self._origin_nodes.items()}
        for name, node in self._tensor_nodes.items():
            tensor = self.options.flow.tensors[name]
            ends = plan.source(tensor, self.options), plan.held(tensor, self.options)
            conversion, _ = self._convert(tensor.value, *ends)
            meant[node - 1], meant[node] = conversion, conversion.holding
        try:
            return tuple(kind.meanings.index(meant[node]) for node, kind in enumerate(self._kinds))
        except ValueError:
            return None

    def decisions(self) -> dict[Hashable, tuple[int, int]]:
        """The node and option for each operator's name and strategy's text."""
        return {
            (task.operator.name, self.options.describe(index, strategy)): (node, option)
            for index, (task, node) in enumerate(
                zip(self.options.flow.tasks, self._task_nodes, strict=True)
            )
            for option, strategy in enumerate(self._kinds[node].meanings)
        }

    def _add_in_run_order(self) -> None:
        flow = self.options.flow
        for index, task in enumerate(flow.tasks):
            tensors = [flow.tensors[name] for name in task.operator.reads if name in flow.tensors]
            for tensor in tensors:
                if tensor.value.name not in self._tensor_nodes:
                    self._add_tensor(tensor)
            at = step(index, COMPUTE)
            self._task_nodes.append(self._add(self._task_kind(flow.twins[index]), at, at + 1))
            for name in task.operator.writes:
                self._add_tensor(flow.tensors[name])
        for name, tensor in flow.tensors.items():
            if name not in self._tensor_nodes:  # An input that is handed straight back.
                self._add_tensor(tensor)
        self._edges += [(node, self._task_nodes[task], table) for node, task, table in self._reads]

    def _add_tensor(self, tensor: LiveTensor) -> None:
        options, value = self.options, tensor.value
        if tensor.writer:
            source = self._task_nodes[tensor.writer.task]
            sources = options.writes(*tensor.writer)
        else:
            source = self._add_origin(value.storage or value.name)
            sources = tuple(
                options.viewed(tensor, origin) for origin in self._kinds[source].meanings
            )
        reads = tuple(options.reads(*reader) for reader in tensor.readers)
        is_cache = value.name in options.flow.presents
        kind = self._tensor_kind(anonymous(value), sources, reads, tensor.converted >= 0, is_cache)
        conversion = self._add(kind.conversion, max(0, tensor.converted), tensor.converted + 1)
        holding = self._add(kind.holding, tensor.converted + 1, tensor.freed)
        self._tensor_nodes[value.name] = holding
        self._edges += [
            (source, conversion, kind.from_source),
            (conversion, holding, kind.to_holding),
        ]
        for reader, table in zip(tensor.readers, kind.to_readers, strict=True):
            self._reads.append((holding, reader.task, table))

    def _add_origin(self, name: str) -> int:
        if name not in self._origin_nodes:
            flow = self.options.flow
            kind = self._origin_kind(anonymous(flow.graph.values[name]), self.options.origins(name))
            self._origin_nodes[name] = self._add(kind, 0, flow.num_steps * (name in flow.weights))
        return self._origin_nodes[name]

    def _add(self, kind: _Kind, start: int, stop: int) -> int:
        self._kinds.append(kind)
        self._intervals.append((start, stop))
        return len(self._kinds) - 1

    def _task_options(self, twin: int) -> _Kind:
        strategies = self.options.strategies(twin)
        sizes = [self.options.demand(twin, strategy).size for strategy in strategies]
        return self._menu(strategies, sizes, [self.options.seconds(twin, s) for s in strategies])

    def _origin_options(self, value: Value, origins: Tilings) -> _Kind:
        return self._menu(origins, [self.options.size(origin, value) for origin in origins])

    def _tensor_options(
        self,
        value: Value,
        sources: Tilings,
        reads: tuple[Tilings, ...],
        movable: bool,
        is_cache: bool,
    ) -> _TensorKind:
        pending = dict.fromkeys(
            read for reader_tilings in reads for read in reader_tilings if PARTIAL in read
        )
        targets = [
            target
            for target in (*tilings(value, self.options.mesh), *pending)
            if all(any(serves(target, read) for read in reader_tilings) for reader_tilings in reads)
        ]
        prices = {
            source: dict(
                self._convert(value, source, target)
                for target in targets
                if source == target or (movable and _is_worthwhile(value, source, target))
                if not is_cache or serves(target, source)
            )
            for source in dict.fromkeys(sources)
        }
        conversions = list(dict.fromkeys(option for row in prices.values() for option in row))
        holdings = list(dict.fromkeys(option.holding for option in conversions))
        return _TensorKind(
            self._menu(conversions, [option.peak for option in conversions]),
            self._menu(holdings, [option.size for option in holdings]),
            self._table(
                [[prices[s].get(option, np.inf) for option in conversions] for s in sources]
            ),
            self._allowing(
                [[option.holding == holding for holding in holdings] for option in conversions]
            ),
            [
                self._allowing([[serves(h.tiling, r) for r in reader_tilings] for h in holdings])
                for reader_tilings in reads
            ],
        )

    def _convert(self, value: Value, source: Tiling, target: Tiling) -> tuple[_Conversion, float]:
        size = self.options.size(target, value)
        if source == target:
            size = 0 if value.storage else size
            return _Conversion(_Holding(target, size), size), 0.0
        seconds, peak = converter(self.options).price(value, source, target)
        return _Conversion(_Holding(target, size), peak), seconds

    def _menu(
        self, meanings: Sequence[Any], sizes: list[int], seconds: list[float] | None = None
    ) -> _Kind:
        self._cost_rows.append(
            OptionCosts(np.array(seconds or [0.0] * len(sizes)), np.array(sizes, np.int64))
        )
        return _Kind(meanings, len(self._cost_rows) - 1)

    def _table(self, rows: list[list[float]] | Floats) -> int:
        self._tables.append(np.array(rows, np.float64))
        return len(self._tables) - 1

    def _allowing(self, rows: list[list[bool]]) -> int:
        return self._table(np.where(rows, 0.0, np.inf))


def _is_worthwhile(value: Value, source: Tiling, target: Tiling) -> bool:
    """Readers take parts of a stored weight for free, so it is never converted to one."""
    return can_become(source, target) and not (value.storage and serves(source, target))
