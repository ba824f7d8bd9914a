"""The limit on a placement's parts, as rows that every placement within it satisfies.

A node's level counts parts that must run before its own. It rises along each edge between two
devices, and never falls along one device's nodes, which run in the stored order. Parts that could
run side by side share a level, so this is a relaxation, and the evaluator has the last word.
"""

from shardplan.model.placement.segments import branches
from shardplan.solvers.core.linear import ONE, ZERO, Expr, total
from shardplan.solvers.placement.assignment import Assignment


def limit_parts(assignment: Assignment, most: int) -> None:
    """Adds the rows. The branches of a merged decoder have separate parts, which add up."""
    counts = (_least_parts(assignment, nodes, most) for nodes in branches(assignment.problem))
    assignment.model.at_most(total(counts), most)


def _least_parts(assignment: Assignment, nodes: list[int], most: int) -> Expr:
    model, problem, on = assignment.model, assignment.problem, assignment.on
    devices = range(problem.num_devices)
    levels: dict[int, Expr] = {}
    latest = [ZERO for _ in devices]
    for node in nodes:
        levels[node] = level = model.level(most - 1)
        producers = {problem.tensors[tensor].producer for tensor in problem.reads[node]}
        for device in devices:
            elsewhere = (ONE - on[node][device]) * most
            for feeder in (producer for producer in producers if producer in levels):
                model.push_up(level, levels[feeder] + on[feeder][device] - on[node][device])
            model.push_up(level, latest[device] - elsewhere)
        for device in devices:
            elsewhere = (ONE - on[node][device]) * most
            latest[device] = model.maximum([latest[device], level - elsewhere])
    used = total(assignment.any_on(nodes, device) for device in devices)
    return model.maximum([used, *(level + 1 for level in latest)])
