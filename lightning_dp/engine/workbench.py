"""Bring shards to the device of the step and back, while the step works on other shards."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from lightning_dp.comm.lanes import Job, ThreadLane, host_buffer
from lightning_dp.engine.homes import Home
from lightning_dp.engine.layout import ALIGNMENT_BYTES
from lightning_dp.engine.slots import Geometry
from lightning_dp.engine.swap import is_swapped, transfer


class Loan:
    """Copies of the tensors that are not at hand. Any other tensor stands for itself."""

    def __init__(self, copies: dict[int, Tensor], arrived: Job) -> None:
        self.copies = copies
        self.wait = arrived

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self.copies.get(id(tensor), tensor)


class Workbench:
    """Two trays take turns: one is stepped while the other is written back and refilled.

    Transfers run in order on one thread, so a tray is never refilled before it is written back.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._trays: list[Tensor | None] = [None, None]

    def fetch(self, tensors: Iterable[Tensor], bounded: bool) -> Loan:
        """Start to copy. If the amount is not `bounded`, swapped tensors are used through their mappings."""
        away = [t for t in tensors if t.device != self._home.device or (bounded and is_swapped(t))]
        if not away:
            return Loan({}, _nothing)
        sizes = [-(-tensor.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for tensor in away]
        copies = {}
        for tensor, room in zip(away, self._next_tray(sum(sizes)).split(sizes), strict=True):
            geometry = Geometry.of(tensor)
            copies[id(tensor)] = geometry.view(room.view(tensor.dtype), 0, geometry.everything)
        return Loan(copies, self._transfer([(copies[id(tensor)], tensor) for tensor in away]))

    def put_back(self, loan: Loan, changed: Iterable[Tensor]) -> Job | None:
        """Start to copy back, and return what waits for that, if there is anything to copy."""
        pairs = [(tensor, loan[tensor]) for tensor in changed if loan[tensor] is not tensor]
        return self._transfer(pairs) if pairs else None

    def _transfer(self, pairs: list[tuple[Tensor, Tensor]]) -> Job:
        def job() -> None:
            for target, source in pairs:
                if is_swapped(target) or is_swapped(source):
                    transfer(target, source)
                else:
                    target.copy_(source, non_blocking=True)

        copier = self._home.copier
        return self._thread.submit(job if copier is None else copier.lane.for_a_thread(job))

    def _next_tray(self, nbytes: int) -> Tensor:
        tray = self._trays.pop(0)
        if tray is None or len(tray) < nbytes:
            if self._home.offloaded:
                tray = host_buffer(nbytes, torch.uint8, self._home.training_device)
            else:
                tray = self._home.allocate(nbytes, torch.uint8)
        self._trays.append(tray)
        return tray[:nbytes]

    @cached_property
    def _thread(self) -> ThreadLane:
        return ThreadLane()


def _nothing() -> None:
    pass
