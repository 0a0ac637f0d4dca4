"""The buckets of the current layout, and their contents seen by parameter."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.bucket import Bucket, build_buckets
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.gradients import ShardedGradients
from lightning_dp.engine.layout import BucketPlan, Holders
from lightning_dp.engine.local_gradients import LocalGradients
from lightning_dp.engine.movement import Move, cut, move_state
from lightning_dp.engine.registry import Registry
from lightning_dp.engine.slots import Slot


class _Master(NamedTuple):
    holders: Holders
    piece: Tensor | None


class Store:
    def __init__(
        self, registry: Registry, control: ControlPlane, transport: Transport, config: EngineConfig
    ) -> None:
        self.buckets: list[Bucket] = []
        self._registry = registry
        self._control = control
        self._transport = transport
        self._config = config
        self._places: dict[int, tuple[Bucket, Slot]] = {}
        self._masters: dict[int, _Master] = {}  # outlives the buckets, for a checkpoint after `fit`
        control.services[Intent.READ_GRADIENTS] = self._serve_gradients

    def move_to(self, plans: Sequence[BucketPlan]) -> None:
        """Rebuild the buckets, keeping weights, masters and gradients. All ranks must call it."""
        holders = {
            t.index: plan.holders(position) for plan in plans for position, t in enumerate(plan.tensors)
        }
        gradients = self._remove_sharded_gradients(holders)
        masters = dict(self._moved_masters(holders, self._transport.device))
        self.buckets, self._places, self._masters = [], {}, {}  # frees the old memory first
        self.buckets = build_buckets(
            plans, self._registry, self._transport, self._config, self._request_gather
        )
        for bucket in self.buckets:
            self._places.update((id(slot.param), (bucket, slot)) for slot in bucket.slots)
            self._restore_gradients(bucket, gradients)
            if bucket.weights is not None and bucket.weights.master is not None:
                for slot in bucket.slots:
                    piece = bucket.weights.pieces.get(slot)
                    self._masters[slot.index] = _Master(holders[slot.index], piece)
                    if piece is not None and slot.index in masters:
                        piece.copy_(masters.pop(slot.index))

    def is_aliased(self) -> bool:
        return any(bucket.weights is not None and bucket.weights.is_aliased() for bucket in self.buckets)

    def whole_masters(self) -> dict[str, Tensor]:
        """The fp32 masters by name, on rank 0. All ranks must call it."""
        if self._masters:
            self._control.meet(Intent.SAVE_CHECKPOINT)
        entries = self._registry.entries
        to_rank_zero = {index: {0: entries[index].geometry.everything} for index in self._masters}
        moved = self._moved_masters(to_rank_zero, torch.device("cpu"))
        return {entries[index].name: master.cpu() for index, master in moved}

    def load_masters(self, wholes: Mapping[int, Tensor]) -> None:
        """Take this rank's pieces from whole tensors, keyed by the ids of their parameters."""
        for key, whole in wholes.items():
            if key in self._places:
                slot = self._places[key][1]
                if slot.index in self._masters and (piece := self._masters[slot.index].piece) is not None:
                    piece.copy_(cut(whole, slot.geometry, slot.geometry.everything, slot.piece))

    def apply_zeroing(self) -> None:
        for gradients in self._sharded_gradients():
            gradients.apply_zeroing()

    def local_gradients(self, params: Sequence[Tensor]) -> LocalGradients:
        self.apply_zeroing()
        local = LocalGradients(self._transport)
        for key, param in {id(param): param for param in params}.items():
            bucket, slot = self._places.get(key, (None, None))
            if bucket is None or slot is None or not isinstance(bucket.gradients, ShardedGradients):
                if param.grad is not None:
                    local.replicated.append(param.grad)
                continue
            local.sharded = True
            if bucket.gradients.has(slot):
                if slot.piece:
                    local.pieces.append(slot.piece_in(bucket.gradients.shard))
                if bucket.gradients.whole is not None:
                    flat = slot.geometry.flatten(slot.whole_in(bucket.gradients.whole))
                    local.copies += [flat[: slot.piece.start], flat[slot.piece.stop :]]
        return local

    def close(self) -> None:
        for index, (holders, piece) in self._masters.items():
            self._masters[index] = _Master(holders, None if piece is None else piece.cpu())
        self._places = {}
        while self.buckets:
            bucket = self.buckets.pop()
            for slot in bucket.slots:
                widened = slot.param.grad_dtype != slot.param.dtype
                if bucket.plan.sharded or widened:
                    slot.param.grad = None
                if widened:
                    slot.param.grad_dtype = slot.param.dtype
            if bucket.weights is not None:
                bucket.weights.disband()
            if isinstance(bucket.gradients, ShardedGradients):
                bucket.gradients.discard()

    def _moved_masters(
        self, holders: Mapping[int, Holders], device: torch.device
    ) -> Iterator[tuple[int, Any]]:
        entries, masters = self._registry.entries, self._masters
        moves = [Move(i, entries[i].geometry, master.holders, holders[i]) for i, master in masters.items()]
        return move_state(moves, lambda index: masters[index].piece, self._control, device)

    def _remove_sharded_gradients(self, holders: Mapping[int, Holders]) -> dict[int, Any]:
        """Empty `.grad` of the stand-ins, and return what they stood for, cut for the new holders."""
        self.apply_zeroing()
        moves, pieces, incoming = [], {}, {}
        for gradients in self._sharded_gradients():
            present = self._control.maximum([gradients.has(slot) for slot in gradients.slots])
            for slot in (slot for slot in gradients.slots if present[slot.position]):
                old = gradients.plan.holders(slot.position)
                moves.append(Move(slot.index, slot.geometry, old, holders[slot.index]))
                piece = slot.piece_in(gradients.shard)
                pieces[slot.index] = piece if gradients.has(slot) else torch.zeros_like(piece)
                own = gradients.results[slot.position].incoming if gradients.has(slot) else slot.param.grad
                incoming[slot.index] = own
                slot.param.grad = None
            gradients.discard()
        moved = dict(move_state(moves, pieces.pop, self._control, self._transport.device))
        return {index: (moved.get(index), own) for index, own in incoming.items()}

    @staticmethod
    def _restore_gradients(bucket: Bucket, removed: dict[int, Any]) -> None:
        gradients = bucket.gradients
        for slot in (slot for slot in bucket.slots if slot.index in removed):
            piece, own = removed.pop(slot.index)
            if piece is not None:
                slot.piece_in(gradients.shard).copy_(piece)
            slot.param.grad = own
            gradients.dirty |= own is not None
            gradients.show(slot)

    def _sharded_gradients(self) -> Iterator[ShardedGradients]:
        return (bucket.gradients for bucket in self.buckets if isinstance(bucket.gradients, ShardedGradients))

    def _request_gather(self, gradients: ShardedGradients) -> None:
        if self._control.rank == 0:
            warnings.warn(
                "Reading or changing `.grad` under ZeRO gathers whole gradients, at a cost. "
                "`self.clip_gradients(...)` and `trainer.strategy.gradient_norm()` work on the shards.",
                stacklevel=1,
            )
        number = list(self._sharded_gradients()).index(gradients)
        self._serve_gradients(self._control.meet(Intent.READ_GRADIENTS, number))

    def _serve_gradients(self, requests: list[Request]) -> None:
        sharded = list(self._sharded_gradients())
        for gradients in (sharded[number] for number in sorted({request.subject for request in requests})):
            if any(self._control.maximum([gradients.is_open])):
                raise RuntimeError(
                    f"Rank {requests[0].rank} read gradients near '{gradients.slots[0].name}' "
                    "when another rank had already begun its next backward. Read gradients on all ranks, or "
                    "before the step, in `on_before_optimizer_step`."
                )
            gradients.gather()
