"""Keep a module's buffers equal to rank 0's."""

import torch
import torch.distributed as dist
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
        requests = self._control.meet(intent, subject, hash(tuple(b.nbytes for b in buffers.values())))
        if len({request.detail for request in requests}) > 1:
            descriptions = [describe(name, buffer) for name, buffer in buffers.items()]
            require_same(self._control, "buffers (`broadcast_buffers=False` allows that)", descriptions)
        broadcast_tensors(buffers.values(), dist.group.WORLD, self._device)
