"""Greedy load balancing (Awerbuch et al., 1995) of senders and relays over the ports.

Each delivery takes the route that adds least to a convex function of the ports' loads. That is done
once for all arrays that share a template.
"""

from collections import Counter, defaultdict
from functools import cache
from itertools import cycle

from shardplan.model.hardware.topology import Port
from shardplan.model.weight_sync.evaluate import Routed, Routing
from shardplan.model.weight_sync.problem import Delivery, Route, SyncProblem, Template

_ENOUGH_DELIVERIES = 48
"""A template with fewer gets several routings, which its arrays take in turn to spread the load."""


def nearest_senders(problem: SyncProblem) -> Routed:
    """The first replica on the receivers' host, or else the first of all, and no relays."""
    hosts = problem.cluster.topology.hosts.tolist()

    def route(delivery: Delivery) -> Route:
        return Route(min(delivery.holders, key=lambda d: hosts[d] != hosts[delivery.receivers[0]]))

    templates = dict.fromkeys(parcel.template for parcel in problem.parcels)
    return _in_turn(problem, {t: [tuple(map(route, t.deliveries))] for t in templates})


def balanced_routes(problem: SyncProblem) -> Routed:
    """Largest arrays first, each delivery takes the route that adds least to the busy ports."""
    topology = problem.cluster.topology
    loads: dict[Port, float] = defaultdict(float)

    @cache
    def options(delivery: Delivery) -> dict[Route, dict[Port, float]]:
        return {route: delivery.seconds_per_byte(route, topology) for route in delivery.routes()}

    def take(delivery: Delivery, size: float) -> Route:
        rates = options(delivery._replace(pieces=()))

        def strain(route: Route) -> float:
            # Cubes, unlike the maximum, still tell routes apart that share the busiest port.
            return sum((loads[p] + size * r) ** 3 - loads[p] ** 3 for p, r in rates[route].items())

        best = min(rates, key=strain)
        for port, rate in rates[best].items():
            loads[port] += size * rate
        return best

    counts = Counter(parcel.template for parcel in problem.parcels)
    variants: dict[Template, list[Routing]] = {}
    for template in sorted(counts, key=lambda t: -counts[t] * sum(t.sizes(0))):
        number = min(counts[template], -(-_ENOUGH_DELIVERIES // max(len(template.deliveries), 1)))
        share = counts[template] / (number * template.parts)
        sizes = [share * size for size in template.whole_sizes]
        variants[template] = [tuple(map(take, template.deliveries, sizes)) for _ in range(number)]
    return _in_turn(problem, variants)


def _in_turn(problem: SyncProblem, variants: dict[Template, list[Routing]]) -> Routed:
    numbers: dict[Routing, int] = {}
    turns = {
        template: cycle([numbers.setdefault(routing, len(numbers)) for routing in routings])
        for template, routings in variants.items()
    }
    return Routed(tuple(next(turns[parcel.template]) for parcel in problem.parcels), tuple(numbers))
