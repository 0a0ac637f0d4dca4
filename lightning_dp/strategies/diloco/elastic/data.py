"""What replicas that share no process group must still get right about their data."""

import time
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_dp.comm.errors import PeersLostError
from lightning_dp.engine.paged_weights import checksum
from lightning_dp.replicas.elastic.keeper import Keeper
from lightning_dp.replicas.elastic.ledger import slot_of
from lightning_dp.strategies._lightning import Trainer, is_overridden

_POLL_SECONDS = 0.02


def preparers(trainer: Trainer) -> list[Any]:
    holders = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
    return [holder for holder in holders if is_overridden("prepare_data", holder)]


def await_preparation(trainer: Trainer, keeper: Keeper, replica_size: int) -> None:
    """Lightning's barrier after `prepare_data` spans only the replica, so this stands in for it."""
    for holder in preparers(trainer):
        first, count = 0, trainer.world_size
        if holder.prepare_data_per_node:
            first, count = trainer.global_rank - trainer.local_rank, trainer.num_devices
        slots = range(first // replica_size, (first + count - 1) // replica_size + 1)
        if slot_of(keeper.token) != slots[0] and not _another_prepares(keeper, slots):
            holder.prepare_data()


def _another_prepares(keeper: Keeper, slots: range) -> bool:
    """Waits until one of `slots` has the data. False if all that come before this one stay away."""
    roll, own, last_seen = keeper.roll, keeper.beat, time.monotonic()
    deadline = last_seen + keeper.terms.timeout
    while keeper.exit is None:
        beats = [beat for beat in roll.beats.values() if slot_of(beat.token) in slots]
        if any(b.token in roll.pulsing and (b.fit, b.has_data) > (own.fit, False) for b in beats):
            break
        if any(slot_of(b.token) < slot_of(own.token) and roll.is_alive(b.token) for b in beats):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > keeper.terms.patience:
            return False
        if time.monotonic() > deadline:
            raise PeersLostError(
                f"Replica {slot_of(own.token)} has waited {keeper.terms.timeout:.0f} s for another to finish "
                "`prepare_data`. If that takes longer, raise `timeout`."
            )
        time.sleep(_POLL_SECONDS)
    return True


class TwinWatch:
    """Warns once if another replica has begun with the same batch."""

    def __init__(self) -> None:
        self._has_looked = self._has_warned = False

    def note(self, keeper: Keeper, batch: Any) -> None:
        if not self._has_looked:
            self._has_looked = True
            parts = tree_leaves(getattr(batch, "data", batch) if hasattr(batch, "keys") else batch)
            sums = tuple(checksum(part.detach()) for part in parts if _is_dense(part))
            keeper.beat.first_batch = hash(sums) if sums else None

    def compare(self, keeper: Keeper) -> None:
        own = keeper.beat
        if self._has_warned or own.first_batch is None:
            return
        alike = (t for t, beat in keeper.roll.living().items() if beat.first_batch == own.first_batch)
        twins = sorted(slot_of(token) for token in alike if token in keeper.record.members)
        if len(twins) > 1 and slot_of(own.token) in twins:
            self._has_warned = True
            warnings.warn(
                f"Replicas {twins} have begun with the same batch, so they seem to train on the same data. "
                "With `min_replicas` or `asynchronous=True`, `torch.distributed.get_rank()` and "
                "`get_world_size()` count within one replica. Shard the data by `trainer.global_rank` and "
                "`trainer.world_size`.",
                stacklevel=1,
            )


def _is_dense(part: Any) -> bool:
    return type(part) is Tensor and part.layout == torch.strided and not (part.is_nested or part.is_quantized)
