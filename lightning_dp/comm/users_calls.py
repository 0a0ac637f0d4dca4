"""Count what has been launched on the group that users' code communicates on.

Note [Launch order]

Gradients and weights travel on a group of their own, beside the default group. NCCL may hang unless all
ranks launch the collectives of both in one order. Ours on the default group follow a meeting. Users' do
not, so each meeting compares their counts, and a backward that has had some holds back its reductions.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

_messages: "WeakKeyDictionary[dist.ProcessGroup, int]" = WeakKeyDictionary()


def count_calls(group: Any) -> int:
    """Collectives, from Python or C++, and sends and receives."""
    count: int = group._get_sequence_number_for_group()
    if not is_nccl(group):
        return count
    _count_messages()  # NCCL's number leaves them out
    return count + _messages.setdefault(group, 0)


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

    for name in ("send", "recv"):  # on the class, since an instance takes no attributes
        setattr(dist.ProcessGroup, name, counting(getattr(dist.ProcessGroup, name)))
