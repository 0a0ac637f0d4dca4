"""Turn the quantised weights of bitsandbytes and torchao back into ordinary ones, a tensor at a time."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lightning_dp.checkpoint.opening import tensor_identity
from lightning_dp.checkpoint.streaming import LazyTensor

_4BIT_STATE = ".quant_state.bitsandbytes__"
_4BIT_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def lazy_weights(state_dict: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """A tied weight is one object under all its keys."""
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, Tensor)}
    unique: dict[Any, LazyTensor] = {}
    return {
        key: LazyTensor(value.shape, value.dtype, partial(_from_torchao, value), is_dequantised=True)
        if hasattr(value, "__tensor_flatten__")
        else unique.setdefault(tensor_identity(value), LazyTensor.of(value))
        for key, value in tensors.items()
    }


def dequantised(weights: Mapping[str, LazyTensor], dtype: torch.dtype, model: Any) -> dict[str, LazyTensor]:
    """Join each weight of bitsandbytes with its scales, which have keys of their own.

    The weights are for `model`, which is not quantised.
    """
    result = dict(weights)
    for key in weights:
        if _4BIT_STATE in key:
            name = key.partition(_4BIT_STATE)[0]
            parts = [key, *(f"{name}.{part}" for part in _4BIT_PARTS)]
            state = {part.removeprefix(f"{name}."): result.pop(part) for part in parts if part in result}
            if name in weights:
                shape = torch.Size(json.loads(weights[key].read().numpy().tobytes())["shape"])
                result[name] = LazyTensor(shape, dtype, partial(_from_4bit, weights[name], state), True)
        elif key.endswith(".SCB"):
            layer, scales = key.removesuffix("SCB"), result.pop(key)
            name = f"{layer}weight"
            result.pop(f"{layer}weight_format", None)
            if name in weights:
                result[name] = LazyTensor(
                    weights[name].shape, dtype, partial(_from_8bit, weights[name], scales), True
                )
    # transformers has replaced each `Conv1D`, as in GPT-2, by a linear layer with the transposed weight.
    for path, module in model.named_modules():
        if isinstance(module, Conv1D) and result.get(key := f"{path}.weight") is not weights.get(key):
            result[key] = _transposed(result[key])
    return result


def _transposed(weight: LazyTensor) -> LazyTensor:
    return replace(weight, shape=weight.shape[::-1], read=lambda: weight.read().T.contiguous())


def _from_torchao(weight: Any) -> Tensor:
    return weight.get_original_weight() if hasattr(weight, "get_original_weight") else weight.dequantize()


def _from_4bit(packed: LazyTensor, state: Mapping[str, LazyTensor]) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    parts = {key: tensor.read() for key, tensor in state.items()}
    return dequantize_4bit(packed.read(), QuantState.from_dict(parts, torch.device("cpu")))


def _from_8bit(codes: LazyTensor, row_maxima: LazyTensor) -> Tensor:
    return codes.read().float().mul_(row_maxima.read()[:, None] / 127)
