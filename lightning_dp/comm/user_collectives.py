"""Count what users' code launches on its group, and run a callback before each such collective.

Note [Launch order]

Gradients and weights travel on a group of their own, beside the default group. NCCL may hang unless all
ranks launch the collectives of both in one order. Ours on the default group follow a meeting. Users' do
not, so each meeting compares their counts, and a backward that has had some holds back its reductions.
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
# Their calls follow a meeting already, or belong to a stock strategy.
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
_messages: "WeakKeyDictionary[dist.ProcessGroup, int]" = WeakKeyDictionary()
severed: "WeakSet[dist.ProcessGroup]" = WeakSet()
"""The groups whose collectives must fail."""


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
    """For `__torch_function__`. These write their operands, perhaps later, and raise no version counter."""
    origin = getattr(function, "__module__", None) or ""
    return origin == "torch.distributed.distributed_c10d" or origin.endswith("ops.c10d")


def count_calls(group: Any) -> int:
    """Collectives, from Python or C++, and sends and receives."""
    count: int = group._get_sequence_number_for_group()
    if not is_nccl(group):
        return count
    _count_messages()  # NCCL's number leaves them out
    return count + _messages.setdefault(group, 0)


def count_users_collectives() -> int:
    """How many calls this rank has made on the default group."""
    world: Any = dist.group.WORLD
    count = count_calls(world)
    if world in severed:  # asked second, since severing, on another thread, adds to the count
        raise PeersLostError(f"Rank {world.rank()} lost its peers: another rank has failed.")
    return count


def count_launches(group: Any) -> int:
    """Collectives alone. Gloo's groups run on separate threads, in any order, and so count as none."""
    return group._get_sequence_number_for_group() if is_nccl(group) else 0


@cache
def is_nccl(group: dist.ProcessGroup) -> bool:
    return "nccl" in dist.get_backend_config(group)


@cache
def _count_messages() -> None:
    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            if group in _messages:
                _messages[group] += 1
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
    """Make a call on behalf of user code, with real tensors in place of stand-ins."""
    return function(*args, **kwargs)
