"""Move per-parameter state from one set of holders to another: for a new layout, a save or a resume.

State is any nest of tensors and plain data. A tensor with the shape of the rank's shard is cut and joined
element by element. Anything else, such as a step count, is copied to each new holder. Quantised state comes
unpacked, with the `Units` that say how it is cut.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_with_path

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routes import deliver
from lightning_dp.engine.interop.quantised_state import Units, locate
from lightning_dp.engine.layout import Geometry, Holders, holders_of
from lightning_dp.engine.offload import trim

# Returns the given elements of a whole tensor, as a new tensor.
ShardReader = Callable[[Tensor, Geometry, range], Tensor]

_BATCH_NUMEL = 2**21  # This bounds the memory that messages take.


@dataclass(frozen=True)
class Move:
    """Which ranks hold which elements of one parameter, before and after a move."""

    index: int
    geometry: Geometry
    old: Holders
    new: Holders
    units: Units | None = None

    def had(self, rank: int) -> range:
        return self.geometry.everything if self.old is None else self.old.get(rank, range(0))

    def gets(self, rank: int) -> range:
        return self.geometry.everything if self.new is None else self.new.get(rank, range(0))

    def sources(self, rank: int) -> list[tuple[int, range]]:
        """Return the ranks that send to `rank`, each with the elements that it sends, in order."""
        wanted = self.gets(rank)
        if self.old is None:
            return [(rank, wanted)] if wanted else []
        return list(holders_of(self.old, wanted).items())

    def targets(self, rank: int, world_size: int) -> dict[int, range]:
        """Return the ranks that `rank` sends to, each with the elements that it gets."""
        if self.old is None:
            return {rank: wanted} if (wanted := self.gets(rank)) else {}
        if self.new is None:
            return dict.fromkeys(range(world_size), self.had(rank))
        return holders_of(self.new, self.had(rank))


def move_state(
    moves: Sequence[Move], fetch: Callable[[int], Any], control: ControlPlane, device: torch.device
) -> Iterator[tuple[int, Any]]:
    """Yield (index, state) for what this rank gets. All ranks must exhaust it, after a negotiation."""
    rank = control.rank
    for batch in _batches(moves):
        outgoing: dict[int, dict[int, Any]] = {}
        for move in batch:
            if not (had := move.had(rank)):
                continue
            state = fetch(move.index)
            for target, part in move.targets(rank, control.world_size).items():
                outgoing.setdefault(target, {})[move.index] = cut(state, move.geometry, had, part, move.units)
        kept = outgoing.pop(rank, {})
        senders = sorted({source for move in batch for source, _ in move.sources(rank)} - {rank})
        received = {rank: kept}
        if any(move.old not in (None, move.new) for move in batch):
            received.update(deliver(control, outgoing, senders, device))
        for move in batch:
            if sources := move.sources(rank):
                parts = [(received[source].pop(move.index), part) for source, part in sources]
                yield move.index, _join(parts, move, move.gets(rank), device)
        trim()


def cut(state: Any, geometry: Geometry, held: range, part: range, units: Units | None = None) -> Any:
    """Return the state of the elements `part`, given the state of the elements `held`."""
    if part == held:
        return state

    def cut_leaf(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or (place := locate(units, path, geometry, held, part)) is None:
            return leaf
        whole, (had, wanted) = place
        if leaf.shape != whole.shape_of(had):
            return leaf
        flat = whole.flatten(leaf) if had == whole.everything else leaf
        return flat[wanted.start - had.start : wanted.stop - had.start].clone()

    return tree_map_with_path(cut_leaf, state)


def _join(parts: list[tuple[Any, range]], move: Move, elements: range, device: torch.device) -> Any:
    states, ranges = zip(*parts, strict=True)

    def join_leaves(path: Any, *leaves: Any) -> Any:
        if (place := locate(move.units, path, move.geometry, elements, *ranges)) is None:
            return leaves[0]
        whole, (joined, *pieces) = place
        sized = zip(leaves, pieces, strict=True)
        if all(isinstance(leaf, Tensor) and leaf.shape == (len(piece),) for leaf, piece in sized):
            target = "cpu" if leaves[0].is_cpu else device
            return whole.view(torch.cat([leaf.to(target) for leaf in leaves]), 0, joined)
        return leaves[0]

    return states[0] if len(parts) == 1 else tree_map_with_path(join_leaves, *states)


def _batches(moves: Sequence[Move]) -> Iterator[list[Move]]:
    batch: list[Move] = []
    size = 0
    for move in moves:
        batch.append(move)
        size += len(move.geometry.everything)
        if size >= _BATCH_NUMEL:
            yield batch
            batch, size = [], 0
    yield batch
