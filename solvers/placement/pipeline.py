"""Contiguity: the devices form a pipeline, in an order that the solver chooses."""

from itertools import chain, combinations, pairwise

from shardplan.model.placement.evaluate import stage_order
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.solvers.core.linear import ONE, ZERO, Expr
from shardplan.solvers.placement.assignment import Assignment

_MAX_ORDERS = 30


def stage_orders(problem: PlacementProblem, twins: list[list[int]]) -> list[list[int]] | None:
    """Every order of the stages in which twins keep their index order, or None if too many."""
    orders: list[list[int]] = [[]]
    chains = [members for members in twins if members[0] not in problem.pools]
    for _ in chain(*chains):
        orders = [
            [*order, device]
            for order in orders
            for members in chains
            for device in [d for d in members if d not in order][:1]
        ]
        if len(orders) > _MAX_ORDERS:
            return None
    return orders


def with_twins_in_order(
    problem: PlacementProblem, placement: Placement, twins: list[list[int]]
) -> Placement:
    """An equivalent pipeline in which interchangeable devices appear in index order."""
    order = stage_order(problem, placement) or []
    renamed: dict[int, int] = {}
    for members in twins:
        renamed |= dict(zip([d for d in order if d in members], members, strict=False))
    return tuple(renamed.get(device, device) for device in placement)


def require_pipeline(assignment: Assignment, twins: list[list[int]]) -> None:
    """Orders the stages. Devices in one list of `twins` keep their order in that list.

    `before[device][node]` says that the node is in an earlier stage than the device. That set,
    and that set joined with the device's own nodes, are both closed under predecessors.
    """
    model, problem = assignment.model, assignment.problem
    chains = [members for members in twins if members[0] not in problem.pools]
    rank = _hinted_ranks(problem, assignment.hint, chains)
    # Colocated nodes in a pool can lie on both sides of a stage, so they are ordered one by one.
    unit_of = list(range(problem.num_nodes)) if problem.pools else problem.group_of
    units = {unit: node for node, unit in enumerate(unit_of)}
    positions = _hinted_positions(problem, assignment.hint, rank)
    before: dict[int, dict[int, Expr]] = {}
    through: dict[int, dict[int, Expr]] = {}
    for members in chains:
        for device in members:
            before[device] = {
                unit: _settled(assignment.on[node], members, device)
                or model.boolean(positions[node] < rank[device])
                for unit, node in units.items()
            }
            through[device] = {
                u: before[device][u] + assignment.on[v][device] for u, v in units.items()
            }
    edges = {(unit_of[u], unit_of[v]) for u, v in problem.forward_edges if unit_of[u] != unit_of[v]}
    for device in before:
        for source, target in sorted(edges):
            model.at_most(before[device][target], before[device][source])
            model.at_most(through[device][target], through[device][source])
        for unit in units:
            model.at_most(through[device][unit], 1)

    def precedes(first: int, second: int, when: Expr) -> None:
        for unit in units:
            model.at_most(through[first][unit] + when, before[second][unit] + 1)

    for members in chains:
        for first, second in pairwise(members):
            if len(chains) == 1 and not problem.pools:
                for unit in units:
                    model.equal(through[first][unit], before[second][unit])
            else:
                precedes(first, second, ONE)
    for left, right in combinations(chains, 2):
        for first in left:
            for second in right:
                in_order = model.boolean(rank[first] < rank[second])
                precedes(first, second, in_order)
                precedes(second, first, ONE - in_order)


def _settled(on: list[Expr], chain: list[int], device: int) -> Expr | None:
    """Whether a node comes before `device`, if the devices that it may use already decide that."""
    homes = {home for home, literal in enumerate(on) if literal is not ZERO}
    position = chain.index(device)
    if homes.issubset(chain[:position]):
        return ONE
    return ZERO if homes.issubset(chain[position:]) else None


def _hinted_ranks(
    problem: PlacementProblem, hint: Placement | None, chains: list[list[int]]
) -> dict[int, int]:
    order = (
        stage_order(problem, hint, pairs=[p for c in chains for p in pairwise(c)]) if hint else None
    )
    return {device: rank for rank, device in enumerate(order or chain(*chains))}


def _hinted_positions(
    problem: PlacementProblem, hint: Placement | None, rank: dict[int, int]
) -> list[float]:
    """Each node's stage. A node in a pool lies just after the last stage that feeds it."""
    if hint is None:
        return [0.0] * problem.num_nodes
    positions = [float(rank.get(device, -0.5)) for device in hint]
    for source, target in problem.forward_edges:
        if hint[target] in problem.pools:
            positions[target] = max(positions[target], positions[source] // 1 + 0.5)
    return positions
