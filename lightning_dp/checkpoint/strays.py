"""Objects in a checkpoint that refer to sharded weights, such as a module among the hyperparameters."""

import copy
import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from lightning_dp.comm.trees import is_plain, leaves, map_leaves
from lightning_dp.engine.slots import Piece


def copy_strays(checkpoint: dict[str, Any], is_sharded: Callable[[Tensor], bool]) -> None:
    """Replace them by whole copies, while the other ranks wait in a meeting and so can help."""
    memo: dict[int, Any] = {}

    def is_stray(leaf: Any) -> bool:
        return not (is_plain(leaf) or isinstance(leaf, Piece)) and _reaches(leaf, is_sharded)

    for key, value in checkpoint.items():
        if any(is_stray(leaf) for _, leaf in leaves(value)):
            checkpoint[key] = map_leaves(lambda _, x: copy.deepcopy(x, memo) if is_stray(x) else x, value)


def _reaches(value: Any, is_sharded: Callable[[Tensor], bool]) -> bool:
    if isinstance(value, Tensor):
        return is_sharded(value)
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            found.append(is_sharded(item))
            return 0

    with suppress(Exception):  # saving will report it
        Finder(io.BytesIO()).dump(value)
    return any(found)
