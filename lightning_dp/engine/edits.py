"""Bring what user code has written to gathered weights into the shards, on all ranks at once.

Note [Edits]
A rank keeps only its part of what it wrote, so an edit counts only once the ranks have compared theirs. That
is a service, less urgent than a gather: a rank that is still reading gets the old weights, and not half of
the new ones. Edits that differ are an error. So is one that some ranks lack, unless they could not make it,
having no batch or not running that block, or it replaces a whole parameter during a run, as loading does.

A rank that alone reads another block in between two writes asks to compare before its peers do. So a rank
that only wants to release a unit may keep it gathered when the edits differ, and compare again later.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import Intent, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.lanes import drain
from lightning_dp.engine.swap import transfer
from lightning_dp.engine.unit import Unit

if TYPE_CHECKING:
    from lightning_dp.engine.pager import Pager

WAY_OUT = (
    "Change weights alike on all ranks, or on one inside `with trainer.strategy.full_parameters():`, "
    "entered on all ranks."
)
_PER_UNIT = 2**24
_NOTHING = -(2**63)


class Edits:
    """A request's subject names the unit, and from 1 on the position of a parameter that is overwritten."""

    def __init__(self, pager: "Pager") -> None:
        self.are_from_a_checkpoint = False
        """If so, all ranks have the same values, and each reads only its part of them."""
        self._pager, self._control = pager, pager.control
        self._may_postpone: Unit | None = None
        self._control.services[Intent.WRITE_WEIGHTS] = self._control.services[Intent.EDIT_WEIGHTS] = (
            self._serve
        )

    def commit(self, unit: Unit, may_postpone: bool = False) -> bool:
        """False if the ranks' edits differ so far, and the unit must therefore stay gathered."""
        # A rank in its forward must not be taken for one that has no batch by SyncBatchNorm's meetings.
        intent = Intent.EDIT_WEIGHTS if unit.is_lent_outside else Intent.WRITE_WEIGHTS
        self._may_postpone = unit if may_postpone else None
        try:
            while unit.is_edited():
                self._serve(self._control.meet(intent, unit.number * _PER_UNIT))
                if may_postpone and self._may_postpone is None:
                    return False
        finally:
            self._may_postpone = None
        return True

    def overwrite(self, unit: Unit, position: int, values: Tensor) -> None:
        subject = unit.number * _PER_UNIT + position + 1
        while True:
            requests = self._control.meet(Intent.EDIT_WEIGHTS, subject)
            is_ours = min(request.subject for request in requests) == subject
            self._serve(requests, values if is_ours else None)
            if is_ours:
                return

    @torch.no_grad()
    def _serve(self, requests: list[Request], values: Tensor | None = None) -> None:
        request = min(requests, key=lambda request: request.subject)
        number, position = divmod(request.subject, _PER_UNIT)
        unit = self._pager.unit_numbered(number)
        with self._pager.transport.compute_streams.joined():
            for weights in unit.buckets:
                if weights.full is not None:
                    weights.finish_gather()
            if position:
                self._overwrite(unit, position - 1, values, request)
            else:
                self._commit(unit)
        unit.edits += 1

    def _commit(self, unit: Unit) -> None:
        control, has_edit = self._control, unit.is_edited()
        digest = hash(tuple(unit.fingerprints())) >> 1 if has_edit else 0
        highest, inverse_of_lowest, source_from_end, is_lacked, is_missed, is_outside, is_rounded, waits = (
            control.maximum(
                [
                    *((digest, ~digest) if has_edit else (_NOTHING, _NOTHING)),
                    has_edit * (control.world_size - control.rank),
                    not has_edit,
                    not has_edit and not control.idle,
                    has_edit and unit.is_lent_outside,
                    has_edit and unit.is_rounded,  # in other ranks' chunks, so these cannot be compared
                    self._may_postpone is unit,
                ]
            )
        )
        if not source_from_end:
            return
        is_partial = (is_missed and is_outside) or (is_lacked and is_rounded)
        differs = highest != ~inverse_of_lowest and not is_rounded
        if waits and (is_partial or differs):
            if self._may_postpone is unit:
                self._may_postpone = None
            return
        if is_partial:
            raise RanksDisagreeError(
                f"The weights around '{unit.name}' were changed on some ranks only. {WAY_OUT}"
            )
        if differs:
            raise RanksDisagreeError(f"The ranks wrote different values around '{unit.name}'. {WAY_OUT}")
        for weights in unit.buckets:
            transport = self._pager.transport
            full = weights.current() if has_edit else transport.allocate(weights.plan.numel, weights.dtype)
            if is_lacked:
                source = control.world_size - source_from_end
                broadcast_tensors([full], control.device_group, transport.device, source)
            if has_edit:
                weights.write_back(full)
                continue
            self._wait_for_readers(weights.shard)
            weights.overwrite_shard(full)
            if weights.full is not None:
                weights.full.copy_(full)
        if unit.unedited is not None:
            unit.unedited = unit.fingerprints()

    def _overwrite(self, unit: Unit, position: int, values: Tensor | None, request: Request) -> None:
        control, device = self._control, self._pager.transport.device
        weights, slot = list(unit.places.values())[position]
        is_from_all = control.is_from_all([request])
        if not (is_from_all or self._pager.is_running):
            raise RanksDisagreeError(
                f"'{slot.name}' is sharded, and was loaded on some ranks only. {WAY_OUT}"
            )
        if not is_from_all:
            whole = torch.empty(slot.geometry.shape, dtype=weights.shard.dtype, device=device)
            if values is not None:
                whole.copy_(values)
            broadcast_tensors([whole], control.device_group, device, request.rank)
            values = whole if values is None else values
        assert values is not None
        if not self.are_from_a_checkpoint:
            complaint = f"The ranks wrote different values to '{slot.name}'. {WAY_OUT}"
            control.consistency.expect_equal(values.to(weights.shard.dtype), complaint)
            if not self._pager.is_running:
                control.consistency.check(control)
        weights.update_offloaded_shard()
        if slot.piece:
            self._wait_for_readers(weights.shard)
            transfer(slot.piece_in(weights.shard), self._pager.read_piece(values, slot.geometry, slot.piece))
        if weights.full is not None:
            is_clean = unit.unedited is not None and not unit.is_edited()
            weights.values_of(slot).copy_(values)
            if is_clean:
                unit.unedited = unit.fingerprints()

    def _wait_for_readers(self, shard: Tensor) -> None:
        if shard.is_cpu:  # a gather for another rank may still be uploading it
            drain(self._pager.transport.device)
