"""Counts the collectives that user code launches, and runs callbacks before them.

Note [Launch order]

Gradients and weights travel on a group of their own, beside the default group. NCCL may hang unless all ranks
launch the collectives of both groups in one order. Our collectives on the default group follow a negotiation.
Users' collectives may not, so each negotiation compares the ranks' counts of them, and a backward that has
had some holds back its reductions.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from lightning_dp._compat.patches import patch
from lightning_dp.comm.errors import PeersLostError

_COLLECTIVE_PREFIXES = ("all", "_all", "reduce", "_reduce", "broadcast", "barrier", "gather", "scatter")
# Collectives from these packages already follow a negotiation, or belong to a stock strategy.
_LIBRARIES = (
    "lightning_dp.",
    "lightning.",
    "lightning_fabric.",
    "pytorch_lightning.",
    "torchmetrics.",
    "torch.nn.",
)

Listener = Callable[[], object]
_listeners: "WeakKeyDictionary[dist.ProcessGroup, list[tuple[int, Listener]]]" = WeakKeyDictionary()
_checks: list[Callable[[dist.ProcessGroup], None]] = []
_unwrap: ExitStack | None = None
"""Restores the collectives of `ProcessGroup`. It is None while they are not wrapped."""
_p2p_counts: "WeakKeyDictionary[dist.ProcessGroup, int]" = WeakKeyDictionary()
severed: "WeakSet[dist.ProcessGroup]" = WeakSet()
"""The groups that the watchdog has broken, and whose collectives must fail."""


def before_collectives(group: dist.ProcessGroup, listener: Listener, undo: ExitStack) -> None:
    """Call `listener`, in place of earlier ones, before each collective that user code makes on `group`."""
    _wrap_collectives(undo)
    entry = (threading.get_ident(), listener)
    _listeners.setdefault(group, []).append(entry)
    undo.callback(_listeners[group].remove, entry)


def check_every_collective(check: Callable[[dist.ProcessGroup], None], undo: ExitStack) -> None:
    """Call `check(group)` before any listener, whichever library or thread launches the collective."""
    _wrap_collectives(undo)
    _checks.append(check)
    undo.callback(_checks.remove, check)


def has_listener(group: dist.ProcessGroup) -> bool:
    return bool(_listeners.get(group))


def is_collective(function: Any) -> bool:
    """For `__torch_function__`: a collective writes its operands, perhaps later, and bumps no version."""
    origin = getattr(function, "__module__", None) or ""
    return origin == "torch.distributed.distributed_c10d" or origin.endswith("ops.c10d")


def count_calls(group: Any) -> int:
    """Count the group's collectives, from Python or C++, and its sends and receives."""
    count: int = group._get_sequence_number_for_group()
    if not is_nccl(group):
        return count
    _start_counting_p2p()  # NCCL's sequence number leaves out sends and receives.
    return count + _p2p_counts.setdefault(group, 0)


def count_users_collectives() -> int:
    """Count the calls that this rank has made on the default group."""
    world: Any = dist.group.WORLD
    count = count_calls(world)
    if world in severed:  # This is checked second, since severing on another thread adds to the count.
        raise PeersLostError(f"Rank {world.rank()} lost its peers: another rank has failed.")
    return count


def count_launches(group: Any) -> int:
    """Count only collectives. Gloo's groups run on separate threads, in any order, so their count is 0."""
    return group._get_sequence_number_for_group() if is_nccl(group) else 0


@cache
def is_nccl(group: dist.ProcessGroup) -> bool:
    return "nccl" in dist.get_backend_config(group)


@cache
def _start_counting_p2p() -> None:
    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            if group in _p2p_counts:
                _p2p_counts[group] += 1
            return method(group, *args, **kwargs)

        return call

    for name in ("send", "recv"):  # The class is patched, since an instance takes no attributes.
        patch(dist.ProcessGroup, name, counting(getattr(dist.ProcessGroup, name)), None)


def _wrap_collectives(undo: ExitStack) -> None:
    global _unwrap

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            for check in _checks:
                check(group)
            if listeners := _listeners.get(group):
                thread, listener = listeners[-1]
                in_backward = torch._C._current_graph_task_id() != -1
                if (thread == threading.get_ident() or in_backward) and _is_from_user_code():
                    listener()
            return method(group, *args, **kwargs)

        return call

    undo.callback(_unwrap_if_unused)
    if _unwrap is None:
        _unwrap = ExitStack()
        for name, method in list(vars(dist.ProcessGroup).items()):
            if name.startswith(_COLLECTIVE_PREFIXES):
                patch(dist.ProcessGroup, name, watched(method), _unwrap)


def _unwrap_if_unused() -> None:
    global _unwrap
    if _unwrap is not None and not _checks and not any(_listeners.values()):
        _unwrap.close()
        _unwrap = None


def _is_from_user_code() -> bool:
    frame: Any = sys._getframe(2)
    while frame is not None:
        origin = frame.f_globals.get("__name__", "")
        if not origin.startswith(("torch.distributed", "typing_extensions")):
            return not origin.startswith(_LIBRARIES) or frame.f_code is call_collective.__code__
        frame = frame.f_back
    return True


def call_collective(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call that counts as user code's, after its proxy tensors were replaced with real ones."""
    return function(*args, **kwargs)
