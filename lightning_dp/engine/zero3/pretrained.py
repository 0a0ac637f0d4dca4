"""Have transformers' `from_pretrained` hold one tensor at a time, so that each is sharded before the next."""

import os
import sys
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_dp._compat.patches import patch

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


class SequentialLoading:
    """Changes how transformers reads a checkpoint until `undo` is closed. The values stay the same."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._is_on = False

    def switch_on_if_imported(self) -> None:
        """Call it whenever a module is built, since user code may import transformers at any time."""
        if self._is_on or (loading := sys.modules.get("transformers.modeling_utils")) is None:
            return
        self._is_on = True
        # Threads would read and cast the whole checkpoint ahead of the sharding.
        if _NO_THREADS not in os.environ:
            os.environ[_NO_THREADS] = "1"
            self._undo.callback(os.environ.pop, _NO_THREADS, None)
        if hasattr(loading, "caching_allocator_warmup"):
            patch(loading, "caching_allocator_warmup", lambda *_, **__: None, self._undo)
        if usual_open := getattr(loading, "safe_open", None):

            def open_unmapped(*args: Any, **kwargs: Any) -> Any:
                return usual_open(*args, **kwargs | ({"backend": "pread"} if "backend" in kwargs else {}))

            patch(loading, "safe_open", open_unmapped, self._undo)


def is_loaded(param: Tensor) -> bool:
    """Whether transformers has given the parameter its final values before registering it."""
    return bool(vars(param).get("_is_hf_initialized"))
