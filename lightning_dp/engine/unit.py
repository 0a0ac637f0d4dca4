"""The weights that stage 3 gathers and releases together, as their guards and modules see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dp.engine.bypasses import in_transform, outside_transforms
from lightning_dp.engine.guard import Keeper, LentParameter, keeper_of
from lightning_dp.engine.paged_weights import PagedWeights, fingerprint
from lightning_dp.engine.saved_weights import saving_references
from lightning_dp.engine.slots import Piece, Slot
from lightning_dp.engine.weights import with_own_storage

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
        """How often user code has changed it; see Note [Edits] in `edits.py`."""
        self.unedited: list[int] | None = None
        """Its fingerprints, while it is lent to code that may write it."""
        self.is_lent_outside = False
        """Whether that is code outside its own modules."""
        self._params = [slot.param for weights in buckets for slot in weights.slots]
        self._version = 0

    @property
    def name(self) -> str:
        return next(iter(self.places.values()))[1].name or "a parameter"

    def fingerprints(self) -> list[int]:
        return [fingerprint(weights.current()) for weights in self.buckets if weights.full is not None]

    def is_edited(self) -> bool:
        return self.unedited is not None and self.unedited != self.fingerprints()

    def stop_watching(self) -> None:
        self.unedited, self.is_lent_outside = None, False

    @override
    def note_alias(self) -> None:
        if self.unedited is None and not self.pager.rank_zero_decides:
            self.unedited = self.fingerprints() if self._version == self._versions() else []

    @override
    def as_alias(self, tensor: Tensor) -> Tensor:
        return tensor if self.pager.rank_zero_decides or in_transform() else with_own_storage(tensor)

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
        if self.pager.rank_zero_decides or self.users:
            return False
        self.pager.flush()
        self.pager.edits.overwrite(self, list(self.places).index(id(param)), values)
        return True

    @contextmanager
    def present(self, watch: bool = True, exact: bool = True) -> Iterator[None]:
        self.pager.need(self, exact)
        if not self.users:
            self._version = self._versions()
        if watch:
            self.note_alias()
            self.is_lent_outside = True
        self.users += 1
        for weights in self.buckets:
            weights.allow_writes()
            weights.lift_guards(nn.Parameter if exact else LentParameter)
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                if self._version != self._versions():
                    self.note_alias()
                for weights in self.buckets:
                    weights.follow_rebinding(self.pager.check_rebinding, self.pager.rank_zero_decides)
                    weights.guard()

    def _versions(self) -> int:
        with torch._C.DisableTorchFunctionSubclass():
            return sum(map(_version_of, self._params))


_version_of = vars(torch._C.TensorBase)["_version"].__get__


def unit_of(param: Tensor) -> Unit | None:
    keeper = keeper_of(param)
    return keeper if isinstance(keeper, Unit) else None


def piece_of(param: Tensor) -> Piece | None:
    """This rank's part of a paged parameter, as of its pager's last `flush`."""
    if (unit := unit_of(param)) is None:
        return None
    weights, slot = unit.places[id(param)]
    return Piece(slot.geometry, slot.piece, slot.piece_in(weights.shard))
