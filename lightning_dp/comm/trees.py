"""Nests of dicts, lists and tuples, addressed by path."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

Path = tuple[Any, ...]


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    if isinstance(tree, dict):
        result = copy.copy(tree)  # keeps the class, and a state dict's `_metadata`
        for key, value in tree.items():
            result[key] = map_leaves(function, value, (*path, key))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, value, (*path, index)) for index, value in enumerate(tree))
    return function(path, tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
