"""Seeded random problems, and an oracle that shares no code with the product."""

import itertools
import os
import random

from shardplan.model.sharding.problem import ShardingProblem

FORBIDDEN = 10**18
SEEDS = range(int(os.environ.get("SHARDPLAN_SEEDS", "60")))


def random_rows(seed, nodes=None, widest=4, forbidding=None):
    """Has empty intervals, parallel edges, loops, ties, forbidden entries and real magnitudes."""
    rng = random.Random(seed)
    count = nodes or rng.randint(1, 6)
    money = rng.choice([5, 1000, 10**13, FORBIDDEN - 1])
    space = rng.choice([5, 1000, 2**40])
    forbidding = rng.choice([0, 0.1, 0.25]) if forbidding is None else forbidding

    def cost():
        if rng.random() < forbidding:
            return rng.choice([FORBIDDEN, 2 * FORBIDDEN])
        return rng.randint(0, rng.choice([money, money, 10]))

    def table(u, v):
        if rng.random() < 0.2 and forbidding:
            follows = [rng.randrange(sizes[v]) for _ in range(sizes[u])]
            return [cost() if t == f else FORBIDDEN for f in follows for t in range(sizes[v])]
        return [cost() for _ in range(sizes[u] * sizes[v])]

    sizes = [rng.randint(1, widest) for _ in range(count)]
    edges = [rng.choices(range(count), k=2) for _ in range(rng.randint(0, 2 * count))]
    starts = [rng.randint(0, count) for _ in sizes]
    rows = {
        "costs": [[cost() for _ in range(size)] for size in sizes],
        "usages": [[rng.randint(0, space) for _ in range(size)] for size in sizes],
        "intervals": [[start, start + rng.randint(0, count)] for start in starts],
        "edges": edges,
        "edge_costs": [table(u, v) for u, v in edges],
    }
    low, high = (
        peak(rows, [row.index(pick(row)) for row in rows["usages"]]) for pick in (min, max)
    )
    some = peak(rows, [rng.randrange(size) for size in sizes])
    limits = [None, low, some, max(some - 1, 0), (2 * low + high) // 3, (low + high) // 2]
    return rows | {"limit": rng.choice(limits)}


def random_problem(seed, **shape):
    return ShardingProblem.from_rows(**random_rows(seed, **shape))


def peak(rows, choice):
    held = list(zip(rows["intervals"], rows["usages"], choice, strict=True))
    return max(
        sum(usages[s] for (start, stop), usages, s in held if start <= time < stop)
        for time, _ in rows["intervals"]
    )


def cost_of(rows, choice):
    """None for a plan that is not feasible."""
    terms = [costs[s] for costs, s in zip(rows["costs"], choice, strict=True)]
    for (u, v), table in zip(rows["edges"], rows["edge_costs"], strict=True):
        terms.append(table[choice[u] * len(rows["costs"][v]) + choice[v]])
    if max(terms) >= FORBIDDEN or (
        rows["limit"] is not None and peak(rows, choice) > rows["limit"]
    ):
        return None
    return sum(terms)


def all_choices(rows):
    return itertools.product(*(range(len(costs)) for costs in rows["costs"]))


def feasible_costs(rows):
    costs = {choice: cost_of(rows, choice) for choice in all_choices(rows)}
    return {choice: cost for choice, cost in costs.items() if cost is not None}
