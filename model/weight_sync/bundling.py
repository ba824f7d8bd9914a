"""Groups transformed arrays into bundles: the connected components of "is made from"."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import networkx as nx

from shardplan.model.weight_sync.arrays import Output, Tiled
from shardplan.model.weight_sync.changes import Bundle, Recipe
from shardplan.model.weight_sync.patches import PADDING


class NamedOutput(NamedTuple):
    """An output with its final name, and that of its scales if it is quantised."""

    name: str
    scale_name: str | None
    output: Output


def bundles(
    sources: Mapping[int, tuple[str, Tiled]], outputs: Sequence[NamedOutput]
) -> list[Bundle]:
    """The bundles of these outputs, whose patches give the numbers of `sources`.

    A source that nothing is made from is a bundle by itself. Equal bundles share one recipe.
    """
    # Outputs are the negative nodes, below the number that stands for padding.
    nodes = {PADDING - 1 - place: named for place, named in enumerate(outputs)}
    joined = nx.utils.UnionFind([*sources, *nodes])
    for node, named in nodes.items():
        joined.union(node, *{patch.source for patch in named.output.patches} - {PADDING})
    recipes: dict[Recipe, Recipe] = {}
    found = []
    for members in joined.to_sets():
        made = [nodes[node] for node in sorted(members, reverse=True) if node in nodes]
        # In the order of their first use, so that layers match however their arrays are listed.
        used = (patch.source for named in made for patch in named.output.patches)
        read = [number for number in dict.fromkeys([*used, *members]) if number in sources]
        local = {PADDING: PADDING} | {number: place for place, number in enumerate(read)}
        recipe = Recipe(
            tuple(sources[number][1] for number in read),
            tuple(_renumbered(named.output, local) for named in made),
        )
        names = [named.name for named in made]
        names += [named.scale_name for named in made if named.scale_name is not None]
        source_names = tuple(sources[number][0] for number in read)
        found.append(Bundle(source_names, tuple(names), recipes.setdefault(recipe, recipe)))
    return found


def _renumbered(output: Output, numbers: Mapping[int, int]) -> Output:
    patches = (patch._replace(source=numbers[patch.source]) for patch in output.patches)
    return output._replace(patches=tuple(patches))
