"""Nested dicts, lists, tuples and JAX pytrees, whose leaves are named by their keys and dots."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardplan.model.errors import InputError

IsLeaf = Callable[[Any], bool]


def is_container(value: object) -> bool:
    """Whether a value has children. None has none, and neither has anything with a shape."""
    return isinstance(value, Mapping | list | tuple) or _registered(value) is not None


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
    None stays None.
    """
    if tree is None:
        return None
    if is_leaf(tree) or not is_container(tree):
        return function(tree, *others)

    def child(key: Any, value: Any) -> Any:
        if value is None:
            return None
        try:
            matches = [other if is_leaf(other) else _indexable(other)[key] for other in others]
        except (KeyError, IndexError, TypeError):
            raise InputError(f"the shardings have no entry for {key!r}") from None
        return map_tree(function, value, *matches, is_leaf=is_leaf)

    if isinstance(tree, Mapping):
        return {key: child(key, value) for key, value in tree.items()}
    if node := _registered(tree):
        children, structure = node
        return structure.unflatten([child(key, value) for key, value in children.items()])
    rebuild = getattr(tree, "_make", type(tree))
    return rebuild([child(place, value) for place, value in enumerate(tree)])


def _registered(value: object) -> tuple[dict[str, Any], Any] | None:
    """The children and the structure of a class that is registered with JAX, or else None."""
    jax = sys.modules.get("jax")  # Nothing can be registered unless the caller has imported it.
    if (
        not jax
        or value is None
        or isinstance(value, Mapping | list | tuple)
        or hasattr(value, "shape")
    ):
        return None
    if jax.tree_util.all_leaves([value]):
        return None
    pairs, structure = jax.tree.flatten_with_path(value, lambda node: node is not value)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, structure


def _indexable(tree: Any) -> Any:
    node = _registered(tree)
    return node[0] if node else tree


def _leaves(tree: Any, is_leaf: IsLeaf, name: str) -> Iterator[tuple[str, Any]]:
    if is_leaf(tree) or not is_container(tree):
        yield name, tree
        return
    tree = _indexable(tree)
    children = tree.items() if isinstance(tree, Mapping) else map(_named, range(len(tree)), tree)
    for key, child in children:
        yield from _leaves(child, is_leaf, f"{name}.{key}" if name else str(key))


def _named(place: int, item: Any) -> tuple[object, Any]:
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str):
        return item[0], item[1]
    is_record = isinstance(item, Mapping) and isinstance(item.get("name"), str)
    return item["name"] if is_record else place, item
