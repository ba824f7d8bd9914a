"""Chooses senders and relays, once for all arrays that share a template."""

from collections import Counter, defaultdict
from functools import cache
from itertools import cycle

from shardplan.model.layouts.boxes import volume
from shardplan.model.weight_sync.evaluate import Routed, Routing
from shardplan.model.weight_sync.ports import Port, Ports
from shardplan.model.weight_sync.problem import Delivery, ManyProblem, Route, Template

_ENOUGH_DELIVERIES = 48
"""A template with fewer gets several routings, which its arrays take in turn to spread the load."""


def nearest_senders(problem: ManyProblem) -> Routed:
    """The first replica on the receivers' host, or else the first of all, and no relays."""
    hosts = [device.host for device in problem.cluster.devices]

    def route(delivery: Delivery) -> Route:
        return Route(min(delivery.holders, key=lambda d: hosts[d] != hosts[delivery.receivers[0]]))

    templates = dict.fromkeys(parcel.template for parcel in problem.parcels)
    return _in_turn(problem, {t: [tuple(map(route, t.deliveries))] for t in templates})


def balanced_routes(problem: ManyProblem) -> Routed:
    """Largest arrays first, each delivery takes the route that adds least to the busy ports."""
    ports = Ports(problem.cluster)
    loads: dict[Port, float] = defaultdict(float)

    @cache
    def options(delivery: Delivery) -> dict[Route, dict[Port, float]]:
        return {route: ports.seconds_per_byte(delivery, route) for route in delivery.routes()}

    def take(delivery: Delivery, copies: float) -> Route:
        size, rates = copies * volume(delivery.box), options(delivery._replace(box=()))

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
        share = template.itemsize * counts[template] / (number * template.parts)
        variants[template] = [
            tuple(take(delivery, share) for delivery in template.deliveries) for _ in range(number)
        ]
    return _in_turn(problem, variants)


def _in_turn(problem: ManyProblem, variants: dict[Template, list[Routing]]) -> Routed:
    numbers: dict[Routing, int] = {}
    turns = {
        template: cycle([numbers.setdefault(routing, len(numbers)) for routing in routings])
        for template, routings in variants.items()
    }
    return Routed(tuple(next(turns[parcel.template]) for parcel in problem.parcels), tuple(numbers))
