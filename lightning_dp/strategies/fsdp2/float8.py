"""FP8 matrix products and FP8 all-gather, through torchao."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

from lightning_dp.strategies.fsdp2.settings import Settings

_TILE = 16  # FP8 kernels need both sides of a weight to be multiples of this


def require_torchao() -> None:
    if find_spec("torchao") is None:
        raise ModuleNotFoundError("`float8=True` needs torchao: `pip install torchao`.")


def choose(model: nn.Module, paths: set[str], blocks: list[nn.Module], settings: Settings) -> set[str]:
    """Those of `paths` that can compute in FP8. The layers outside blocks are too sensitive for it."""
    device = settings.device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError(
            f"`float8=True` needs compute capability 8.9, which {torch.cuda.get_device_name(device)} lacks. "
            "Use `precision='bf16-mixed'` alone."
        )
    modules = {path: model.get_submodule(path) for path in paths}
    chosen = {
        path
        for path, module in modules.items()
        if type(module) is nn.Linear
        and module not in blocks
        and module.in_features % _TILE == module.out_features % _TILE == 0
    }
    if not chosen:
        raise ValueError(
            f"`float8=True` found no `nn.Linear` inside a block whose sizes are multiples of {_TILE}. "
            "Choose blocks that have some with `auto_wrap_policy`, or leave `float8` off."
        )
    return chosen


def convert(model: nn.Module, path: str, settings: Settings, split: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # type: ignore[import-untyped]

    linear = model.get_submodule(path)
    assert isinstance(linear, nn.Linear)
    # torchao's all-gather does not pad, and it would scale each tensor-parallel part differently.
    gathers = settings.mesh.shard > 1 and linear.out_features % settings.mesh.shard == 0 and not split
    config = Float8LinearConfig(
        enable_fsdp_float8_all_gather=gathers, emulate=settings.device.type == "cpu", pad_inner_dim=True
    )
    model.set_submodule(path, convert_to_float8_training(linear, config=config).train(linear.training))


def plain(local: Tensor) -> Tensor:
    """A shard without the wrapper that casts it for the all-gather."""
    return local._tensor if hasattr(local, "fsdp_pre_all_gather") else local  # type: ignore[attr-defined]
