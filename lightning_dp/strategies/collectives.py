"""Lightning's collectives, each begun with a meeting.

A rank that waits in one can thus serve the others, and ranks that are out of step get an error, not a hang.
"""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.engine.registry import describe, require_same
from lightning_dp.strategies._lightning import DDPStrategy

_T = TypeVar("_T")
_PATIENCE_AFTER_AN_ERROR = timedelta(seconds=20)


class MeetingStrategy(DDPStrategy):
    _control: ControlPlane | None = None

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet(Intent.BARRIER)

    @override
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if not self._meet(Intent.BROADCAST):
            return super().broadcast(obj, src)
        assert self._control is not None
        box = [obj]
        dist.broadcast_object_list(box, src, group=self._control.group)
        return box[0]

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if isinstance(tensor, Tensor) and group in (None, dist.group.WORLD):
            self._meet_with_equal_shapes(Intent.REDUCE, tensor)
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group in (None, dist.group.WORLD):
            self._meet_with_equal_shapes(Intent.ALL_GATHER, tensor)
        return super().all_gather(tensor, group, sync_grads)

    @torch.compiler.disable
    def _meet(self, intent: Intent, detail: int = 0) -> list[Request]:
        """Meet the other ranks, if they have been started."""
        if self._control is None or not dist.is_initialized():
            return []
        self._shorten_patience_after_an_error()
        return self._control.meet(intent, detail=detail)

    @torch.compiler.disable
    def _meet_with_equal_shapes(self, intent: Intent, tensor: Tensor) -> None:
        """A backend that is given unequal ones aborts, hangs or returns garbage."""
        if (
            len({request.detail for request in self._meet(intent, hash((*tensor.shape, tensor.itemsize)))})
            > 1
        ):
            assert self._control is not None
            what = f"tensors for `{intent.name.lower()}`, which needs equal shapes"
            require_same(self._control, what, [describe("tensor", tensor)])

    def _shorten_patience_after_an_error(self) -> None:
        """All ranks have raised alike, but a callback that then saves may do so on only one."""
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        if self._control is not None:
            interrupted = trainer is not None and trainer.interrupted
            self._control.patience = _PATIENCE_AFTER_AN_ERROR if interrupted else None
