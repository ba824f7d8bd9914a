"""Nested dicts, lists and tuples, whose leaves are named by their keys joined with dots."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardplan.model.errors import InputError

IsLeaf = Callable[[Any], bool]


def is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def flatten(tree: Any, is_leaf: IsLeaf = lambda value: False) -> dict[str, Any]:
    """The leaves by name. A list of (name, leaf) pairs counts as a dict."""
    leaves: dict[str, Any] = {}
    for name, leaf in _leaves(tree, is_leaf, ""):
        if name in leaves:
            raise InputError(f"two arrays are named {name!r}")
        leaves[name] = leaf
    return leaves


def map_tree(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf) -> Any:
    """Calls `function` on each leaf of `tree` and its match in each of `others`.

    One of `others` may have a leaf where `tree` has a container, which then goes for all in it.
    """
    if is_leaf(tree) or not is_container(tree):
        return function(tree, *others)

    def child(key: Any) -> Any:
        try:
            matches = [other if is_leaf(other) else other[key] for other in others]
        except (KeyError, IndexError, TypeError):
            raise InputError(f"the shardings have no entry for {key!r}") from None
        return map_tree(function, tree[key], *matches, is_leaf=is_leaf)

    if isinstance(tree, Mapping):
        return {key: child(key) for key in tree}
    rebuild = getattr(tree, "_make", type(tree))
    return rebuild([child(place) for place in range(len(tree))])


def _leaves(tree: Any, is_leaf: IsLeaf, name: str) -> Iterator[tuple[str, Any]]:
    if is_leaf(tree) or not is_container(tree):
        yield name, tree
        return
    children = tree.items() if isinstance(tree, Mapping) else map(_named, range(len(tree)), tree)
    for key, child in children:
        yield from _leaves(child, is_leaf, f"{name}.{key}" if name else str(key))


def _named(place: int, item: Any) -> tuple[object, Any]:
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str):
        return item[0], item[1]
    is_record = isinstance(item, Mapping) and isinstance(item.get("name"), str)
    return item["name"] if is_record else place, item
