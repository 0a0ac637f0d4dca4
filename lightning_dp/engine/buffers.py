"""Keep a module's buffers equal to those of the first rank that has data."""

import torch
from torch import Tensor, nn

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.engine.registry import describe, require_same


class BufferSync:
    """Covers what a checkpoint would hold. Non-persistent buffers, such as masks, stay local."""

    def __init__(self, module: nn.Module, control: ControlPlane, device: torch.device, enabled: bool) -> None:
        self._module = module
        self._control = control
        self._device = device
        self._enabled = enabled
        self.discover()

    def discover(self) -> None:
        ignored = getattr(self._module, "_ddp_params_and_buffers_to_ignore", ())
        self._places = [
            (full_name, owner, name)
            for prefix, owner in self._module.named_modules()
            for name, _ in owner._buffers.items()
            if self._enabled
            and name not in owner._non_persistent_buffers_set
            and (full_name := f"{prefix}.{name}".lstrip(".")) not in ignored
        ]

    def meet_and_sync(self, intent: Intent, subject: int = 0) -> None:
        """The sync rides on a meeting, which also checks that no rank has resized a buffer."""
        buffers: dict[str, Tensor] = {
            full_name: buffer
            for full_name, owner, name in self._places
            if (buffer := getattr(owner, name, None)) is not None
        }
        sizes = hash(tuple(buffer.nbytes for buffer in buffers.values())) >> 1
        requests = self._control.meet(intent, subject, 2 * sizes + self._control.idle)
        if len({request.detail >> 1 for request in requests}) > 1:
            descriptions = [describe(name, buffer) for name, buffer in buffers.items()]
            require_same(self._control, "buffers (`broadcast_buffers=False` allows that)", descriptions)
        source = min(requests, key=lambda request: request.detail & 1).rank
        broadcast_tensors(buffers.values(), self._control.device_group, self._device, source)
