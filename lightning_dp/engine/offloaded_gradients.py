"""Gradient shards that are kept off the training device, in CPU memory or on disk."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.lanes import Job
from lightning_dp.comm.transport import Pending
from lightning_dp.engine.gradient_shards import StagedShards
from lightning_dp.engine.swap import is_swapped, transfer, trim


class OffloadedShards(StagedShards):
    """An accelerator's backward only queues the download. Whoever first uses `shard` waits for it."""

    _finish_download: Job | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._copier = self._home.copier

    @property
    def shard(self) -> Tensor:
        if self._finish_download is not None:
            self._finish_download()
            self._finish_download = None
        return self._shard

    @shard.setter
    def shard(self, values: Tensor) -> None:
        self._shard = values

    @override
    def _reduce(self, add: bool) -> Pending:
        own = self._buffer[self.span.start : self.span.stop]
        if add and (own.is_cpu or is_swapped(self._shard)):
            self._clear_dropped(self.shard if len(self._kept) < len(self.slots) else self._shard)
        reduced = self.link.reduce_scatter(self._buffer, self.plan.bounds, own, self.contributed)
        if self._copier is None:
            return reduced.followed_by(lambda: self._store(own, add))
        if is_swapped(self._shard):
            is_free, self._finish_download = self._copier.download_to_disk(
                self._shard, own, add, reduced.wait
            )
            return Pending(is_free, self.transport.traffic)

        def download() -> None:
            reduced.wait()
            if add:  # on the device, so that the host need not wait for either
                own.add_(self._clear_dropped(self._shard.to(own.device, non_blocking=True)))
            self._shard.copy_(own, non_blocking=True)

        downloaded = self._copier.lane.submit(download)
        self._finish_download = downloaded.finish
        return Pending(downloaded, self.transport.traffic)

    def _store(self, own: Tensor, add: bool) -> None:
        if add:
            self._shard.add_(own)
            trim()
        else:
            transfer(self._shard, own)
