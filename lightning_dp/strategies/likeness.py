"""Descriptions of what all ranks must have built alike, or they would hang or drift apart."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.engine.registry import describe, shared_tensors
from lightning_dp.strategies._lightning import Trainer

_OF_TRAINER = (
    "accumulate_grad_batches",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "max_epochs",
    "max_steps",
    "check_val_every_n_epoch",
)
# Arguments, and the attributes in which the strategies that take them keep them.
_OF_STRATEGY = {
    "transport": "_transport_name",
    "exact_evaluation": "_exact_evaluation",
    "sharding_strategy": "sharding_strategy",
    "tensor_parallel_size": "tensor_parallel_size",
    "device_mesh": "_mesh_shape",
    "cpu_offload": "_cpu_offload",
    "float8": "_float8",
    "unshard_after_run": "_unshard_after_run",
    "auto_wrap_policy": "_wrap_policy",
}


def common_settings(strategy: Any, trainer: Trainer) -> dict[str, Any]:
    settings = {"strategy": type(strategy).__name__, "the call": trainer.state.fn and trainer.state.fn.value}
    if engine_config := getattr(strategy, "_config", None):
        settings |= {name: value for name, value in vars(engine_config).items() if name != "offload_dir"}
    settings |= {name: getattr(strategy, field, None) for name, field in _OF_STRATEGY.items()}
    return settings | {name: getattr(trainer, name) for name in _OF_TRAINER}


def describe_values(values: Mapping[str, Any], place: str = "") -> list[str]:
    return [f"{name}={_spell(value)}{place}" for name, value in values.items()]


def describe_optimizers(
    module: nn.Module, optimizers: Sequence[Optimizer], configs: Iterable[Any]
) -> list[str]:
    names = {id(tensor): f"'{name}'" for name, tensor in shared_tensors(module, buffers=False)}
    local = {id(param) for param in module.parameters()} - names.keys()
    lines = []
    for number, optimizer in enumerate(optimizers):
        title = f"optimizer {number} ({type(optimizer).__name__})"
        lines.append(title)
        for position, group in enumerate(optimizer.param_groups):
            place = f" in group {position} of {title}"
            shared = (param for param in group["params"] if id(param) not in local)
            lines += [(names.get(id(p)) or describe("a tensor outside the model", p)) + place for p in shared]
            options = {
                key: group[key] for key in sorted(group, key=str) if key not in ("params", "param_names")
            }
            lines += describe_values(options, place)
    for number, config in enumerate(configs):
        title = f"scheduler {number} ({type(config.scheduler).__name__})"
        options = {"interval": config.interval, "frequency": config.frequency}
        if type(config.scheduler).__module__.startswith("torch."):  # another may well note its rank
            options |= {k: v for k, v in vars(config.scheduler).items() if isinstance(v, int | float)}
        lines += [title, *describe_values(options, f" in {title}")]
    return lines


def _spell(value: Any) -> str:
    """Without addresses or devices, which differ between processes."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        return repr(value.item())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spell, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_spell, value)))}}}"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    return value.__name__ if isinstance(value, type) else f"<{type(value).__name__}>"
