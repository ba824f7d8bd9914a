"""Orders of nodes and of devices along which a pipeline can be cut."""

import networkx as nx

from shardplan.model.placement.problem import PlacementProblem


def pipeline_blocks(problem: PlacementProblem) -> list[list[int]]:
    """The smallest sets of nodes that no pipeline can separate, in a topological order."""
    group_of = problem.group_of
    if len(problem.groups) == problem.num_nodes:
        return problem.groups
    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(problem.groups)))
    graph.add_edges_from((group_of[u], group_of[v]) for u, v in problem.forward_edges)
    condensed = nx.condensation(graph)
    blocks = {
        block: sorted(node for group in groups for node in problem.groups[group])
        for block, groups in condensed.nodes(data="members")
    }
    order = nx.lexicographical_topological_sort(condensed, key=lambda block: blocks[block][0])
    return [blocks[block] for block in order]


def device_orders(problem: PlacementProblem) -> list[list[int]]:
    """A few promising stage orders: as listed, fastest first, and each of those reversed."""
    totals = problem.weighted_times.sum(axis=0, where=problem.allowed)
    listed = list(range(problem.num_devices))
    by_speed = sorted(listed, key=lambda device: totals[device])
    twin_of = {device: members[0] for members in problem.twins for device in members}
    orders = (listed, by_speed, listed[::-1], by_speed[::-1])
    distinct = {tuple(twin_of[device] for device in order): order for order in orders[::-1]}
    return list(distinct.values())[::-1]
