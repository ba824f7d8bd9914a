"""The sharding problem as an integer linear model."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from shardplan.model.sharding.problem import FORBIDDEN, Choice, ShardingProblem
from shardplan.solvers.linear import ZERO, Expr, LinearModel, total, weighted_sum
from shardplan.solvers.search import Search

ShardingSearch = Search[ShardingProblem, Choice]


class ShardingFormulation:
    def __init__(self, search: ShardingSearch) -> None:
        problem, hint = search.problem, search.plan
        self.model = model = LinearModel()
        ceiling = min(search.cost + 1, FORBIDDEN)
        dearest = max(
            c.max(where=c < ceiling, initial=0) for c in (problem.costs, problem.edge_costs)
        )
        self.unit = unit = int(dearest) // 2**40 + 1
        self.picks = [
            [
                model.boolean(bool(hint and hint[v] == s)) if cost < ceiling else ZERO
                for s, cost in enumerate(costs)
            ]
            for v, costs in enumerate(np.split(problem.costs, problem.starts[1:-1]))
        ]
        for literals in self.picks:
            model.equal(total(literals), 1)
        flat = [literal for literals in self.picks for literal in literals]
        terms = list(zip((problem.costs // unit).tolist(), flat, strict=True))
        tables = np.split(problem.edge_costs, problem.table_starts[1:-1])
        for (u, v), table in zip(problem.edges.tolist(), tables, strict=False):
            rows: list[list[Expr]] = [[] for _ in self.picks[u]]
            columns: list[list[Expr]] = [[] for _ in self.picks[v]]
            for entry in np.flatnonzero(table < ceiling).tolist():
                s, t = divmod(entry, len(columns))
                pair = model.boolean(bool(hint and (hint[u], hint[v]) == (s, t)))
                rows[s].append(pair)
                columns[t].append(pair)
                terms.append((int(table[entry]) // unit, pair))
            for pairs, literal in zip(rows + columns, self.picks[u] + self.picks[v], strict=True):
                model.equal(total(pairs), literal)
        model.objective = weighted_sum(terms)
        if problem.limit is not None:
            timeline, step = problem.timeline, problem.limit // 2**30 + 1
            usages = (problem.usages // step).tolist()
            for moment in range(len(timeline.times)):
                live = (timeline.first <= moment) & (moment < timeline.stop)
                used = weighted_sum(
                    (usages[i], flat[i]) for i in np.flatnonzero(live[problem.nodes])
                )
                model.at_most(used, problem.limit // step)

    def decode(self, values: Sequence[int]) -> Choice:
        return tuple([pick.value(values) for pick in picks].index(1) for picks in self.picks)

    def cut_off(self, plan: Choice) -> None:
        chosen = (picks[s] for picks, s in zip(self.picks, plan, strict=True))
        self.model.at_most(total(chosen), len(plan) - 1)

    def decisions(self) -> Mapping[Hashable, Expr]:
        """Keyed by (node index, strategy index)."""
        return {(v, s): pick for v, picks in enumerate(self.picks) for s, pick in enumerate(picks)}
