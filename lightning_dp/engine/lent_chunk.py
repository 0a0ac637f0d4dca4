"""Find out whether a forward has changed an offloaded shard's weights, without making the host wait."""

import torch
from torch import Tensor

from lightning_dp.comm.lanes import Queued, host_buffer
from lightning_dp.engine.offloading import Copier


class LentChunk:
    """A copy of this rank's chunk on the training device, from before user code got to see it.

    No version counter shows a write through `.data`, so the device compares. Until the host has its answer
    the copy holds the newest values, and gathers read it in place of the shard.
    """

    def __init__(self, own: Tensor, copier: Copier | None) -> None:
        self.values = own.clone()
        self._copier = copier
        self._changed = own.new_zeros((), dtype=torch.bool)
        self._answer: tuple[Queued, Tensor] | None = None

    def follow(self, own: Tensor) -> None:
        self._changed = self._changed | (self.values.view(torch.int64) != own.view(torch.int64)).any()
        self.values.copy_(own)
        if self._copier is not None:
            changed, flag = self._changed, host_buffer(1, torch.bool, own.device)
            changed.record_stream(self._copier.lane.stream)  # it may be dropped before the download ends
            self._answer = self._copier.lane.submit(lambda: flag.copy_(changed, non_blocking=True)), flag

    def has_changed(self) -> bool:
        if self._answer is None:
            return self._copier is None and bool(self._changed)
        downloaded, flag = self._answer
        downloaded.finish()
        return bool(flag)
