"""Give a model on the meta device the shapes of LoRA and of quantised weights, without their libraries."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp.cli.plan.quantities import PlanError
from lightning_dp.engine.quantised.weights import is_quantised

QUANTISATIONS = ("nf4", "int8")
_BLOCK_SIZE = 64  # of bitsandbytes' 4-bit formats


class PackedWeight(Tensor):
    """A quantised weight with the components that bitsandbytes would store."""

    packed: Tensor
    scales: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, weight: Tensor, kind: str) -> "PackedWeight":
        self: Any = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)
        count = weight.numel()
        nbytes, scales = (count // 2, count // _BLOCK_SIZE) if kind == "nf4" else (count, len(weight))
        self.packed = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        self.scales = torch.empty(scales, dtype=torch.float32, device="meta")
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["packed", "scales"], None

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"a planned quantised weight has no values for {func}")


def linear_layers(blocks: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """The blocks' linear layers with their names, without adapters. GPT-2 calls them `Conv1D`."""
    return {
        module: path.removesuffix(".base_layer").rpartition(".")[2]
        for block in blocks
        for path, module in block.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D") and "lora_" not in path
    }


def add_lora(
    model: nn.Module, layers: dict[nn.Module, str], rank: int, targets: list[str], dtype: torch.dtype
) -> None:
    """Freeze the model in `dtype`, and give fp32 adapters to the `targets` among `layers`, or to all."""
    names = dict.fromkeys(layers.values())
    if not names:
        raise PlanError("--lora-rank found no linear layer in a block. See --auto-wrap-policy.")
    if unknown := [name for name in targets if name not in names]:
        raise PlanError(f"--lora-target {unknown[0]!r} is not valid. Choose from: {', '.join(names)}.")
    for param in model.parameters():
        if not is_quantised(param) and param.is_floating_point():
            param.requires_grad_(False).data = param.data.to(dtype)
    for layer in (layer for layer, name in layers.items() if name in (targets or names)):
        outputs, inputs = layer.get_parameter("weight").shape[:: 1 if isinstance(layer, nn.Linear) else -1]
        layer.lora_A = nn.Linear(inputs, rank, bias=False, device="meta")
        layer.lora_B = nn.Linear(rank, outputs, bias=False, device="meta")


def quantise(layers: Iterable[nn.Module], kind: str) -> None:
    for layer in layers:
        weight: Any = layer.weight
        if not is_quantised(weight):
            packed: Any = PackedWeight(weight, kind)
            layer._parameters["weight"] = packed
