"""A block's compiled `forward`."""

from collections.abc import Callable
from typing import Any

import torch


class Compiled:
    """A class of ours around it, so that a copy of the block gets the original."""

    def __init__(self, forward: Callable[..., Any], options: dict[str, Any]) -> None:
        self.__wrapped__ = forward
        self._compiled = torch.compile(forward, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)
