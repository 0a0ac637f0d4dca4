"""Apply what user code writes to ZeRO-3 weights to the shards of all ranks.

Note [Edits]
When user code writes to unsharded weights, each rank keeps only its own shard of the result. So an edit takes
effect only after the ranks have compared their versions. That op has a lower priority than an all-gather, so
a rank that is still reading gets the old weights, and not half of the new ones. Edits that differ are an
error. So is an edit that only some ranks made, unless the others had no batch or did not run that block, or
it replaces a whole parameter during a run, as loading does, before the others have computed with it.

If one rank reads block B in the middle of editing A, it asks to compare A before the others have finished.
So if the edits differ and the rank only wanted to reshard A, it keeps A gathered and compares again later.
"""

import weakref
from collections.abc import Mapping
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.streams import drain
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.layout import ParamView
from lightning_dp.engine.offload import transfer
from lightning_dp.engine.redistribute import ShardReader
from lightning_dp.engine.zero3.weights import ShardedWeights, fingerprint

_ADVICE = (
    "Change weights alike on all ranks, or on one inside `with trainer.strategy.full_parameters():`, "
    "entered on all ranks."
)
_SUBJECTS_PER_PART = 2**24
_NO_DIGEST = -(2**63)
_T = TypeVar("_T")


class WatchedWeights:
    """The *part* of a unit whose edits are compared and committed together: one block's parameters."""

    def __init__(self, number: int, views: Mapping[ShardedWeights, list[ParamView]]) -> None:
        self.number = number
        self.places = [(weights, view) for weights, members in views.items() for view in members]
        self.spans = [(weights, span) for weights in views for span in weights.spans_of(views[weights])]
        """The ranges of the buckets that it fills."""
        self.edits = 0
        """How often user code has changed it."""
        self.clean_fingerprints: list[int] | None = None
        """Its fingerprints before any edit. They are set only while user code may write to it."""
        self.is_used_outside = False
        """Whether code outside its own module may have written to it."""

    @property
    def name(self) -> str:
        return self.places[0][1].name or "a parameter"

    def fingerprints(self) -> list[int]:
        gathered = ((weights, span) for weights, span in self.spans if weights.full is not None)
        return [fingerprint(weights.current(span)) for weights, span in gathered]

    def is_edited(self) -> bool:
        return self.clean_fingerprints is not None and self.clean_fingerprints != self.fingerprints()


class RunState(Protocol):
    """What `Edits` needs of the `Unsharder`."""

    is_training: bool

    @property
    def is_running(self) -> bool: ...


def look_up(known: Mapping[int, _T], number: int, control: ControlPlane) -> _T:
    """Return the unit or the part that another rank has named."""
    if (found := known.get(number)) is None:
        raise RanksDisagreeError(
            f"Another rank is using sharded weights that rank {control.rank} no longer has. Keep a "
            "sharded model on all ranks for as long as one of them uses it."
        )
    return found


class Edits:
    """Compares and commits edits, one part at a time; see Note [Edits].

    A request's subject encodes a part's number and, to overwrite one parameter, its position counted from 1.
    """

    def __init__(
        self, run: RunState, control: ControlPlane, transport: Transport, read_shard: ShardReader
    ) -> None:
        self.are_from_a_checkpoint = False
        """Whether a checkpoint is being loaded. All ranks then have equal values, so none are compared."""
        self.parts: weakref.WeakValueDictionary[int, WatchedWeights] = weakref.WeakValueDictionary()
        self.computed_with: set[int] = set()
        """The numbers of the parts whose own modules have run in this pass."""
        self._run, self._control, self._transport, self._read_shard = run, control, transport, read_shard
        self._may_postpone: WatchedWeights | None = None
        for op in (Op.WRITE_WEIGHTS, Op.WRITE_OUTSIDE_FORWARD):
            self._control.register(op, self._handle)

    def commit(self, part: WatchedWeights, may_postpone: bool = False) -> bool:
        """Apply the part's edit. Return False if the edits still differ, and it must stay unsharded."""
        # A write inside forward must be handled before `SYNC_BATCH_NORM`, and any other after it.
        op = Op.WRITE_OUTSIDE_FORWARD if part.is_used_outside else Op.WRITE_WEIGHTS
        self._may_postpone = part if may_postpone else None
        try:
            while part.is_edited():
                self._handle(self._control.negotiate(op, part.number * _SUBJECTS_PER_PART))
                if may_postpone and self._may_postpone is None:
                    return False
        finally:
            self._may_postpone = None
        return True

    def overwrite(self, part: WatchedWeights, position: int, values: Tensor) -> None:
        subject = part.number * _SUBJECTS_PER_PART + position + 1
        while True:
            requests = self._control.negotiate(Op.WRITE_OUTSIDE_FORWARD, subject)
            is_ours = min(request.subject for request in requests) == subject
            self._handle(requests, values if is_ours else None)
            if is_ours:
                return

    @torch.no_grad()
    def _handle(self, requests: list[Request], values: Tensor | None = None) -> None:
        request = min(requests, key=lambda request: request.subject)
        number, position = divmod(request.subject, _SUBJECTS_PER_PART)
        part = look_up(self.parts, number, self._control)
        with self._transport.compute_streams.joined():
            for weights, _ in part.spans:
                if weights.full is not None:
                    weights.finish_gather()
            if position:
                self._overwrite(part, position - 1, values, request)
            else:
                self._commit(part)
        part.edits += 1

    def _commit(self, part: WatchedWeights) -> None:
        """Compare the ranks' edits, and write them to the shards of all ranks if they are consistent."""
        control, has_edit = self._control, part.is_edited()
        digest = hash(tuple(part.fingerprints())) >> 1 if has_edit else 0
        is_rounded = any(weights.is_rounded for weights, _ in part.spans)
        highest, inverse_of_lowest, source_from_end, *flags = control.maximum(
            [
                *((digest, ~digest) if has_edit else (_NO_DIGEST, _NO_DIGEST)),
                has_edit * (control.world_size - control.rank),
                not has_edit,
                not has_edit and not control.idle,
                has_edit and part.is_used_outside,
                has_edit and is_rounded,  # Rounded weights differ by rank, so cannot be compared.
                self._may_postpone is part,
            ]
        )
        any_without_edit, any_active_without_edit, is_outside, any_rounded, any_postpones = flags
        if not source_from_end:
            return
        is_partial = (any_active_without_edit and is_outside) or (any_without_edit and any_rounded)
        differs = highest != ~inverse_of_lowest and not any_rounded
        if any_postpones and (is_partial or differs):
            if self._may_postpone is part:
                self._may_postpone = None
            return
        if is_partial:
            raise RanksDisagreeError(
                f"The weights around '{part.name}' were changed on some ranks only. {_ADVICE}"
            )
        if differs:
            raise RanksDisagreeError(f"The ranks wrote different values around '{part.name}'. {_ADVICE}")
        transport = self._transport
        for weights, span in part.spans:
            values = weights.current(span) if has_edit else transport.allocate(len(span), weights.dtype)
            if any_without_edit:
                source = control.world_size - source_from_end
                broadcast_tensors([values], control.device_group, transport.device, source)
            if has_edit:
                weights.write_back(span, values)
                continue
            self._wait_for_readers(weights.shard)
            weights.overwrite_shard(span, values)
            if weights.full is not None:
                weights.full[span.start : span.stop].copy_(values)
        if part.clean_fingerprints is not None:
            part.clean_fingerprints = part.fingerprints()

    def _overwrite(
        self, part: WatchedWeights, position: int, values: Tensor | None, request: Request
    ) -> None:
        """Replace one parameter's values. Ranks that were not given any receive them from one that was."""
        control, device = self._control, self._transport.device
        weights, view = part.places[position]
        is_from_all = control.is_from_all([request])
        if not (is_from_all or self._run.is_running):
            raise RanksDisagreeError(
                f"'{view.name}' is sharded, and was loaded on some ranks only. {_ADVICE}"
            )
        if not is_from_all:
            has_run, has_asked = part.number in self.computed_with, values is not None
            precedes_forward = has_asked and self._run.is_training and not has_run
            if all(control.maximum([precedes_forward, has_run and not has_asked and not control.idle])):
                raise RanksDisagreeError(
                    f"'{view.name}' was loaded on some ranks only, inside a step in which the others have "
                    f"already computed with its old values. {_ADVICE}"
                )
            full = torch.empty(view.geometry.shape, dtype=weights.shard.dtype, device=device)
            if values is not None:
                full.copy_(values)
            broadcast_tensors([full], control.device_group, device, request.rank)
            values = full if values is None else values
        assert values is not None
        if not self.are_from_a_checkpoint:
            message = f"The ranks wrote different values to '{view.name}'. {_ADVICE}"
            control.consistency.expect_equal(values.to(weights.shard.dtype), message)
            if not self._run.is_running:
                control.consistency.check(control)
        weights.update_offloaded_shard()
        if view.local_range:
            self._wait_for_readers(weights.shard)
            own = self._read_shard(values, view.geometry, view.local_range)
            transfer(view.shard_in(weights.shard), own)
        if weights.full is not None:
            is_clean = part.clean_fingerprints is not None and not part.is_edited()
            weights.values_of(view).copy_(values)
            if is_clean:
                part.clean_fingerprints = part.fingerprints()

    def _wait_for_readers(self, shard: Tensor) -> None:
        if shard.is_cpu:  # An all-gather for another rank may still be uploading it.
            drain(self._transport.device)
