"""Under mixed precision matrix layers are gathered in 16 bits, which is right only where autocast is on."""

from typing import Any

import torch
from torch import nn

from lightning_dp.strategies.fsdp2.settings import Settings
from lightning_dp.strategies.fsdp2.weight import Gathered


def autocast_rounds(module: nn.Module) -> bool:
    """Whether autocast would cast the module's weights anyway, and keep the copies until backward."""
    matrix_layers = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
    return isinstance(module, matrix_layers) or type(module).__name__ == "Conv1D"  # Hugging Face's GPT-2


class ExactOutsideAutocast(dict[str, Any]):
    """A layer's parameters. With autocast off it finds its shards, which gather themselves unrounded."""

    def __init__(self, params: dict[str, Any], settings: Settings) -> None:
        super().__init__(params)
        self._device_type, self._dtype = settings.device.type, settings.low_dtype

    def __getitem__(self, name: str) -> Any:
        param = dict.__getitem__(self, name)
        if torch.is_autocast_enabled(self._device_type) or type(param) is not Gathered:
            return param
        return param._successor if param.dtype == self._dtype else param
