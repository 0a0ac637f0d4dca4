"""Routes messages between any ranks by way of neighbours. See Note [Neighbours].

All ranks must make the same calls, after a negotiation.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

import torch

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.topology import distances, is_large

_T = TypeVar("_T")


def fold(control: ControlPlane, message: _T, combine: Callable[[_T, _T], _T]) -> _T | None:
    """Combine all ranks' messages on rank 0. The first argument of `combine` is from the lower ranks."""
    for child in _children(control):
        message = combine(message, control.exchange({}, [child])[child])
    if control.rank == 0:
        return message
    control.exchange({_parent(control): message}, [])
    return None


def stream_to_rank_zero(control: ControlPlane, messages: Iterable[_T]) -> Iterator[_T]:
    """Yield all ranks' messages on rank 0, one at a time. The others get none, but must exhaust it too."""

    def received(child: int) -> Iterator[_T]:
        while batch := control.exchange({}, [child])[child]:
            yield batch[0]

    everything = chain(messages, *map(received, _children(control)))
    if control.rank == 0:
        yield from everything
        return
    for message in everything:
        control.exchange({_parent(control): [message]}, [])
    control.exchange({_parent(control): []}, [])


def deliver(
    control: ControlPlane, outgoing: Mapping[int, Any], sources: Iterable[int], device: torch.device
) -> dict[int, Any]:
    """Like `ControlPlane.exchange`, for ranks that need not be neighbours."""
    rank, size = control.rank, control.world_size
    if not is_large(size):
        return control.exchange(outgoing, list(sources), device)
    in_transit = [(rank, target, message) for target, message in outgoing.items()]
    for distance in distances(size):
        leaving = [item for item in in_transit if (item[1] - rank) % size & distance]
        in_transit = [item for item in in_transit if not (item[1] - rank) % size & distance]
        behind = (rank - distance) % size
        in_transit += control.exchange({(rank + distance) % size: leaving}, [behind], device)[behind]
    return {source: message for source, _, message in in_transit}


def _parent(control: ControlPlane) -> int:
    return control.rank & (control.rank - 1)


def _children(control: ControlPlane) -> list[int]:
    """The ranks form a binomial tree, in which each child's subtree follows that of the child before."""
    reach = control.rank & -control.rank or control.world_size
    children = (control.rank + distance for distance in distances(control.world_size) if distance < reach)
    return [child for child in children if child < control.world_size]
