"""Measure the memory that is free for a rank, and place new shards where there is some."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dp._values import show_bytes
from lightning_dp.checkpoint.storage import available_bytes
from lightning_dp.comm.streams import is_accelerator
from lightning_dp.engine.footprint import stored_bytes
from lightning_dp.engine.offload import Copier, OffloadTarget, SwapSpace
from lightning_dp.engine.quantised.module import has_sharded_components
from lightning_dp.engine.zero3.module import units_in
from lightning_dp.engine.zero3.units import unit_of

USABLE_ON_HOST = 0.9
"""The rest of a host's free memory is left to data loaders and the system."""


class RankMemory(NamedTuple):
    """A rank's device, and how many ranks share that device and its host."""

    device: torch.device
    ranks_per_device: int
    ranks_per_host: int

    def free_on_host(self) -> int:
        # The physical memory stands in where the system does not report what is available.
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return int(min(available_bytes(), physical)) // self.ranks_per_host

    def free_on_device(self) -> int:
        if not is_accelerator(self.device):
            return self.free_on_host()
        module = torch.get_device_module(self.device)
        free, total = module.mem_get_info(self.device)
        allocated = module.memory_allocated(self.device)
        cached = module.memory_reserved(self.device) - allocated
        allowed = module.get_per_process_memory_fraction(self.device) * total - allocated
        return int(min(free // self.ranks_per_device + cached, allowed))

    def room_for(self, model: nn.Module) -> tuple[int, int]:
        """Return the bytes on the device and on the host that would be free without `model`."""
        tensors = [*model.parameters(), *model.buffers()]
        tensors = [t for t in tensors if unit_of(t) is None and not has_sharded_components(t)]
        tensors += [weights.shard for unit in units_in(model) for weights in unit.buckets]
        on_host = min(sum(stored_bytes(t) for t in tensors if t.device.type == "cpu"), _private_bytes())
        host = self.free_on_host() + int(on_host)
        if not is_accelerator(self.device):
            return host, host
        return self.free_on_device() + sum(stored_bytes(t) for t in tensors if t.device == self.device), host


def _private_bytes() -> float:
    """The most that this process can give back. Pages of a mapped file, or a parent's, are not among it."""
    with suppress(OSError):
        if match := re.search(r"Private_Dirty:\s+(\d+) kB", Path("/proc/self/smaps_rollup").read_text()):
            return int(match[1]) * 1024
    return float("inf")


@dataclass(frozen=True, kw_only=True)
class SpillingTarget(OffloadTarget):
    """Holds the shards of a model of unknown size: on the device, then on the host, and then on disk."""

    memory: RankMemory
    kept_on_device: float
    kept_on_host: float

    @classmethod
    def at(cls, memory: RankMemory, offload_dir: str | os.PathLike[str]) -> "SpillingTarget":
        """It leaves half of each memory for building the model, but less of the last one."""
        return cls(
            memory.device,
            offloaded=True,
            swap=SwapSpace(offload_dir) if offload_dir else None,
            copier=Copier(memory.device) if is_accelerator(memory.device) else None,
            memory=memory,
            kept_on_device=memory.free_on_device() / 2,
            kept_on_host=memory.free_on_host() * (0.5 if offload_dir else 1 - USABLE_ON_HOST),
        )

    @override
    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes, memory = numel * dtype.itemsize, self.memory
        with torch.inference_mode(False):
            if is_accelerator(memory.device) and memory.free_on_device() - nbytes >= self.kept_on_device:
                return torch.zeros(numel, dtype=dtype, device=memory.device)
            if (free := memory.free_on_host()) - nbytes >= self.kept_on_host:
                return torch.zeros(numel, dtype=dtype, device="cpu")  # not pinned, which torch would keep
        if self.swap is None:
            raise RuntimeError(
                'ZeROStrategy(stage="auto") has no room for the model, even sharded: while it is being '
                f"built, the host has {show_bytes(free)} left for each rank, and the next shard takes "
                f"{show_bytes(nbytes)}. Use more nodes, build it in 16 bits or fewer, or give `offload_dir`, "
                "a folder on a fast local disk."
            )
        return self.swap.allocate(numel, dtype)
