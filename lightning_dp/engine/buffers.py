"""Keep a module's buffers equal to those of the first rank that has data."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.engine.registry import describe, require_same


class BufferSync:
    """Covers what a checkpoint would hold. Non-persistent buffers, such as masks, stay local.

    As under torch's DDP, they are broadcast before the forward that follows a step, so hooks in between still
    see each rank's own.
    """

    def __init__(self, module: nn.Module, control: ControlPlane, device: torch.device, enabled: bool) -> None:
        self.is_due = True
        self._module = module
        self._control = control
        self._device = device
        self._enabled = enabled
        self._was_idle = False
        self.discover()

    def discover(self) -> None:
        self._places = saved_buffers(self._module) if self._enabled else []

    def note_step(self) -> None:
        self.is_due, self._was_idle = True, self._control.idle

    def sync_if_due(self) -> None:
        if self.is_due and self._places:
            self.meet_and_sync()

    def meet_and_sync(self) -> None:
        """The meeting also checks that no rank has resized a buffer."""
        buffers = self._buffers()
        sizes = hash(tuple(buffer.nbytes for buffer in buffers.values())) >> 1
        requests = self._control.meet(Intent.SYNC_BUFFERS, detail=2 * sizes + self._was_idle)
        if len({request.detail >> 1 for request in requests}) > 1:
            descriptions = [describe(name, buffer) for name, buffer in buffers.items()]
            require_same(self._control, "buffers (`broadcast_buffers=False` allows that)", descriptions)
        source = min(requests, key=lambda request: request.detail & 1).rank
        broadcast_tensors(buffers.values(), self._control.device_group, self._device, source)
        self.is_due = self._was_idle = False

    def sync_for_saving(self) -> None:
        """Rank 0's are saved, so it must not be behind for lack of data. Call it after a meeting."""
        if self._places and self._control.first_rank(not (self.is_due and self._was_idle)):
            self.meet_and_sync()

    def _buffers(self) -> dict[str, Tensor]:
        found = ((full_name, getattr(owner, name, None)) for full_name, owner, name in self._places)
        return {name: buffer for name, buffer in found if buffer is not None and not is_lazy(buffer)}


def saved_buffers(root: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """The full name, the owner and the attribute of each buffer that all ranks share."""
    ignored = getattr(root, "_ddp_params_and_buffers_to_ignore", ())
    return [
        (full_name, owner, name)
        for prefix, owner in root.named_modules()
        for name, _ in owner._buffers.items()
        if name not in owner._non_persistent_buffers_set
        and (full_name := f"{prefix}.{name}".lstrip(".")) not in ignored
    ]
