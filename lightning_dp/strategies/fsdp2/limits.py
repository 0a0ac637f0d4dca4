"""What `fully_shard` cannot do, refused before it goes wrong."""

import warnings
from functools import cache

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_dp.engine.registry import parameters_of
from lightning_dp.strategies.fsdp2.settings import Settings
from lightning_dp.strategies.fsdp2.shard import Shard

_WAY_OUT = "`strategy='ldp_zero3'`"
_DTENSOR_SYMPTOMS = (
    "DTensor",
    "sharding strategy",
    "data is not allocated yet",
    "invalid python storage",
    "incompatible tensor type",
    "have different slots",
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
        if hasattr(module, "_get_fsdp_state"):
            raise ValueError(
                f"'{path}' is sharded already. Remove the calls to `fully_shard`, which FSDP2Strategy makes "
                "itself, and choose the blocks with `auto_wrap_policy`."
            )


@cache
def refuse_shards_as_data() -> torch.library.Library:
    """torch allows `tensor.data = shard`, and then crashes. For good, since shards outlive a run."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def before_assigning_data(target: torch.Tensor, source: torch.Tensor) -> bool:
        if type(source) is Shard and not isinstance(target, DTensor):
            raise RuntimeError("An ordinary tensor cannot take a DTensor as its `.data`.")
        with torch._C.DisableTorchFunction():
            return check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel that only passes the call on
        library.impl(check, before_assigning_data, "PythonTLSSnapshot")
    return library


def check_optimizer(optimizer: Optimizer) -> None:
    is_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    if is_sparse and any(isinstance(param, DTensor) for param in parameters_of(optimizer)):
        raise ValueError(
            "SparseAdam holds a sharded weight, whose gradient is dense. Keep it in an "
            f"`nn.Embedding(sparse=True)`, which is not sharded, or use {_WAY_OUT}."
        )


def explain(error: BaseException) -> None:
    """Add the cause to torch's errors about code that takes a shard for an ordinary tensor."""
    if isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _DTENSOR_SYMPTOMS):
        error.args = (
            f"{error}\nUnder FSDP2Strategy, weights and gradients are DTensor shards, and a block's whole "
            "weights exist only while that block is being called. To keep one, or to pass it to a "
            f"`torch.func` transform, take a `.clone()`, which is an ordinary tensor. To save or export the "
            "model, enter `with trainer.strategy.full_parameters():` on all ranks. "
            f"Or use {_WAY_OUT}.",
        )
