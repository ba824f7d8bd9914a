"""Groups a placement's nodes into pieces that can each run in one go."""

from collections.abc import Sequence

from shardplan.model.placement.problem import Placement, PlacementProblem


def branches(problem: PlacementProblem) -> list[list[int]]:
    """The nodes of each branch of a merged decoder, which their names tell, or else all nodes."""
    sides = [
        [index for index, node in enumerate(problem.nodes) if node.name.endswith(suffix)]
        for suffix in ("@else", "@then")
    ]
    is_merged = all(sides) and sum(map(len, sides)) == problem.num_nodes
    crosses = is_merged and any(
        problem.nodes[u].name[-5:] != problem.nodes[v].name[-5:] for u, v in problem.edges
    )
    return sides if is_merged and not crosses else [list(range(problem.num_nodes))]


def count_parts(problem: PlacementProblem, placement: Placement) -> int:
    """The parts of an export, counting any that no output depends on."""
    return sum(len(segments(problem, placement, nodes)) for nodes in branches(problem))


def segments(
    problem: PlacementProblem, placement: Placement, nodes: Sequence[int]
) -> list[tuple[int, list[int]]]:
    """(device, nodes) in run order. Each device keeps the stored order; a pipeline has one each.

    `nodes` are those that run, in ascending order.
    """
    feeders: list[list[int]] = [[] for _ in problem.nodes]
    for source, target in problem.edges:
        if placement[source] != placement[target]:
            feeders[target].append(source)
    queues: list[list[int]] = [[] for _ in range(problem.num_devices)]
    for node in nodes:
        queues[placement[node]].append(node)
    done: set[int] = set()

    def ready(queue: list[int]) -> int:
        blocked = (i for i, node in enumerate(queue) if not done.issuperset(feeders[node]))
        return next(blocked, len(queue))

    pieces = []
    while waiting := [device for device, queue in enumerate(queues) if queue]:
        can_finish = [device for device in waiting if ready(queues[device]) == len(queues[device])]
        device = min(can_finish or waiting, key=lambda device: queues[device][0])
        count = ready(queues[device])
        pieces.append((device, queues[device][:count]))
        done.update(queues[device][:count])
        del queues[device][:count]
    return pieces
