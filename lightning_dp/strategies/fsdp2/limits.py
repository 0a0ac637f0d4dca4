"""What `fully_shard` cannot do, refused before it goes wrong."""

from collections.abc import Iterable, Set
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_dp.strategies._lightning import StochasticWeightAveraging, WeightAveraging
from lightning_dp.strategies.fsdp2.settings import Settings

_WAY_OUT = "`strategy='ldp_zero3'`"
_DTENSOR_SYMPTOMS = (
    "DTensor",
    "sharding strategy",
    "data is not allocated yet",
    "invalid python storage",
    "not have been used in the graph",
)


def check_settings(settings: Settings) -> None:
    if settings.precision not in ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"):
        raise ValueError(
            f"FSDP2Strategy does not support `precision='{settings.precision}'`. Choose from '32-true', "
            "'64-true', 'bf16-mixed', '16-mixed', 'bf16-true' and '16-true'; for FP8, add `float8=True`."
        )


def check_unchanged(before: Settings, now: Settings) -> None:
    for name, value in vars(before).items():
        if vars(now)[name] != value:
            raise ValueError(
                f"The model was sharded with {name}={value!r}, and cannot change to {vars(now)[name]!r}. "
                "Save a checkpoint and load it into a new model."
            )


def check_model(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise ValueError(f"`fully_shard` cannot shard the scripted module '{path}'. Use {_WAY_OUT}.")
        if hasattr(module, "_get_fsdp_state"):
            raise ValueError(
                f"'{path}' is sharded already. Remove the calls to `fully_shard`, which FSDP2Strategy makes "
                "itself, and choose the blocks with `auto_wrap_policy`."
            )
    names: dict[int, str] = {}
    for name, param in model.named_parameters():
        address = param.data_ptr() if type(param.data) is torch.Tensor else 0
        if address and (other := names.setdefault(address, name)) != name:
            raise ValueError(
                f"'{name}' and '{other}' share memory, which sharding would undo. Tie them by assigning "
                "the parameter itself, not its `.data`."
            )


def check_unit(params: dict[str, nn.Parameter], settings: Settings) -> None:
    dtypes: dict[torch.dtype, str] = {}
    for name, param in params.items():
        if param.ndim == 0:
            raise ValueError(
                f"`fully_shard` cannot shard the 0-dimensional parameter '{name}'. Give it the shape [1], "
                f"or use {_WAY_OUT}."
            )
        if param.is_complex():
            raise ValueError(f"`fully_shard` cannot shard the complex parameter '{name}'. Use {_WAY_OUT}.")
        if param.requires_grad:
            dtypes.setdefault(
                torch.float32 if settings.low_dtype and param.itemsize == 2 else param.dtype, name
            )
    if len(dtypes) > 1:
        found = " and ".join(f"'{name}' is {dtype}" for dtype, name in dtypes.items())
        raise ValueError(
            f"`fully_shard` needs one dtype for a block's trainable parameters, but {found}. Use {_WAY_OUT}."
        )


def check_callbacks(callbacks: Iterable[object]) -> None:
    for callback in callbacks:
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise ValueError(
                f"{type(callback).__name__} keeps a plain copy of the model, which cannot follow the DTensor "
                f"shards of `fully_shard`. Use {_WAY_OUT}."
            )


def check_optimizer(optimizer: Optimizer, sharded_ids: Set[int]) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS flattens all parameters, which DTensors forbid. Use `strategy='ldp_ddp'`.")
    if isinstance(optimizer, torch.optim.Adafactor):
        raise ValueError(f"Adafactor's row and column statistics do not work on DTensors. Use {_WAY_OUT}.")
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) not in sharded_ids:
                raise ValueError(
                    f"{type(optimizer).__name__} holds a tensor of shape {list(param.shape)} that was not a "
                    "parameter of the model when it was sharded, so `fully_shard` would not average its "
                    "gradient. Create layers in `__init__` or `configure_model` and read `parameters()` in "
                    f"`configure_optimizers`, or use {_WAY_OUT}."
                )


class DataWatch:
    """Notices `param.data = value`, which a DTensor accepts and then ignores."""

    def __init__(self, model: nn.Module) -> None:
        self._params: dict[str, Any] = dict(model.named_parameters())
        self._seen = self._look()

    def check(self) -> None:
        before, self._seen = self._seen, self._look()
        for name, (old_storage, old_shard), (storage, shard) in zip(
            self._params, before, self._seen, strict=True
        ):
            if storage is not old_storage and shard is old_shard:
                raise RuntimeError(
                    f"The `.data` of '{name}' was replaced, which has no effect on a DTensor. Write to it in "
                    f"place, as with `.data.copy_(value)`, or use {_WAY_OUT}."
                )

    def _look(self) -> list[tuple[object, object]]:
        return [(param.untyped_storage(), param._local_tensor) for param in self._params.values()]


def explain(error: BaseException) -> None:
    """Add the cause to torch's errors about code that takes a shard for an ordinary tensor."""
    if isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _DTENSOR_SYMPTOMS):
        error.args = (
            f"{error}\nUnder FSDP2Strategy, weights and gradients are DTensor shards, except for a block's "
            "weights while that block is being called. Read one with `.full_tensor()` on all ranks, take "
            f"gradient norms with `trainer.strategy.gradient_norm()`, or use {_WAY_OUT}.",
        )
