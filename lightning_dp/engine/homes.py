"""Where shards live between their uses: on the training device, in CPU memory, or on disk."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dp.comm.lanes import host_buffer, is_accelerator
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.offloading import Copier
from lightning_dp.engine.slots import Geometry
from lightning_dp.engine.swap import SwapSpace, is_swapped, transfer


@dataclass(frozen=True)
class Home:
    training_device: torch.device
    offloaded: bool = False
    swap: SwapSpace | None = None
    copier: Copier | None = None
    """Set if the training device is an accelerator."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.offloaded else self.training_device

    @property
    def is_away(self) -> bool:
        """Whether using a shard on the training device takes a transfer."""
        return self.swap is not None or self.device != self.training_device

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self.swap is not None:
            return self.swap.allocate(numel, dtype)
        with torch.inference_mode(False):
            if self.offloaded:
                return host_buffer(numel, dtype, self.training_device).zero_()
            return torch.zeros(numel, dtype=dtype, device=self.device)

    def keep(self, tensor: Tensor) -> Tensor:
        """`tensor` if it is here already, or else a copy that is."""
        if self.swap is None or not tensor.ndim:
            return tensor.to(self.device)
        if is_swapped(tensor):
            return tensor
        geometry = Geometry.of(tensor)
        copy = geometry.view(self.allocate(tensor.numel(), tensor.dtype), 0, geometry.everything)
        transfer(copy, tensor)
        return copy


@dataclass(frozen=True)
class Homes:
    optimizer: Home
    """Of optimizer state, masters and gradient shards. The step runs on its device."""
    parameters: Home

    @classmethod
    def of(cls, config: EngineConfig, device: torch.device) -> "Homes":
        def home(offload: str | None) -> Home:
            swap = SwapSpace(config.offload_dir) if offload == "nvme" else None
            return Home(device, offload is not None, swap, Copier(device) if is_accelerator(device) else None)

        return cls(home(config.offload_optimizer), home(config.offload_parameters))

    def start_new_files(self) -> None:
        for home in (self.optimizer, self.parameters):
            if home.swap is not None:
                home.swap.start_new_file()
