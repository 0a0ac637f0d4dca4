"""The weights that stage 3 gathers and releases together, as their guards and modules see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.control import Intent
from lightning_dp.comm.lanes import drain
from lightning_dp.engine.bypasses import in_transform, outside_transforms
from lightning_dp.engine.guard import Keeper, keeper_of
from lightning_dp.engine.paged_weights import PagedWeights, fingerprint
from lightning_dp.engine.saved_weights import saving_references
from lightning_dp.engine.slots import Piece, Slot
from lightning_dp.engine.swap import transfer

if TYPE_CHECKING:
    from lightning_dp.engine.pager import Pager


class Unit(Keeper):
    """Buckets that are gathered and released together."""

    def __init__(self, pager: "Pager", number: int, buckets: list[PagedWeights]) -> None:
        self.pager = pager
        self.number = number
        self.buckets = buckets
        self.places: dict[int, tuple[PagedWeights, Slot]] = {
            id(slot.param): (weights, slot) for weights in buckets for slot in weights.slots
        }
        self.users = 0
        self.is_rounded = False
        """Whether its last gather went through a codec; see Note [Rounded weights] in `pager.py`."""
        self.edits = 0
        """How often it has been changed from outside its modules; see Note [Edits] in `pager.py`."""
        self.unedited: list[int] | None = None
        """Its fingerprints, while it is lent to such code."""

    @property
    def name(self) -> str:
        return next(iter(self.places.values()))[1].name or "a parameter"

    def fingerprints(self) -> list[int]:
        return [fingerprint(weights.current()) for weights in self.buckets if weights.full is not None]

    def is_edited(self) -> bool:
        return self.unedited is not None and self.unedited != self.fingerprints()

    @override
    @contextmanager
    def lend(self, to_read: bool = False, to_its_module: bool = False) -> Iterator[None]:
        recomputing = torch._C._current_graph_task_id() != -1
        is_outside = not (to_its_module or recomputing)
        present = self.present(watch=is_outside and not to_read, exact=is_outside)
        if in_transform() or not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            with outside_transforms(present):
                self.pager.pin_units_in_use()  # the graph saves the weights themselves
                yield
        else:
            with present, saving_references(self.pager):
                yield

    @override
    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """So `load_state_dict` gathers nothing, and reads only this rank's part of a checkpoint."""
        if self.pager.rank_zero_decides:
            return False
        self.pager.flush(announce=True)
        weights, slot = self.places[id(param)]
        if weights.full is not None:
            return False
        self.pager.control.meet(Intent.WRITE_WEIGHTS)
        if slot.piece:
            if weights.shard.is_cpu:
                drain(self.pager.transport.device)  # a gather for another rank may still be reading it
            transfer(slot.piece_in(weights.shard), self.pager.read_piece(values, slot.geometry, slot.piece))
        return True

    @contextmanager
    def present(self, watch: bool = True, exact: bool = True) -> Iterator[None]:
        self.pager.need(self, exact)
        if watch and self.unedited is None and not self.pager.rank_zero_decides:
            self.unedited = self.fingerprints()
        self.users += 1
        for weights in self.buckets:
            weights.allow_writes()
            weights.lift_guards()
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                for weights in self.buckets:
                    weights.guard()
                    weights.follow_rebinding(self.pager.check_rebinding, self.pager.rank_zero_decides)


def unit_of(param: Tensor) -> Unit | None:
    keeper = keeper_of(param)
    return keeper if isinstance(keeper, Unit) else None


def piece_of(param: Tensor) -> Piece | None:
    """This rank's part of a paged parameter, as of its pager's last `flush`."""
    if (unit := unit_of(param)) is None:
        return None
    weights, slot = unit.places[id(param)]
    return Piece(slot.geometry, slot.piece, slot.piece_in(weights.shard))
