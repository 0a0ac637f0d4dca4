"""The strategies' arguments: those taken over from Lightning, unknown ones, and their docstrings.

Also the descriptions by which ranks check that they were all given the same settings and optimizers.
"""

import difflib
import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp import _values
from lightning_dp._compat.lightning import Trainer
from lightning_dp.engine.registry import describe, shared_tensors


def check_stock_arguments(
    *,
    find_unused_parameters: bool = False,
    gradient_as_bucket_view: bool = False,
    static_graph: bool = False,
    check_reduction: bool = False,
    skip_all_reduce_unused_params: bool = False,
    batched_grad_copy: bool = False,
    ddp_comm_state: Any = None,
    ddp_comm_hook: Any = None,
    ddp_comm_wrapper: Any = None,
    model_averaging_period: Any = None,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    init_sync: bool = True,
    process_group: Any = None,
    device_mesh: Any = None,
    mixed_precision: Any = None,
    delay_all_reduce_named_params: Any = None,
    param_to_hook_all_reduce: Any = None,
    bucket_cap_mb_list: Any = None,
) -> None:
    """Accept a `DDPStrategy` config. The first six only tune torch's DDP; the rest must be at their defaults.

    They are spelled out because LightningCLI reads this signature.
    """
    given = locals()
    defaults = inspect.signature(check_stock_arguments).parameters
    for name, replacement in OF_DDP.items():
        if _values.optional(given[name]) != defaults[name].default:
            raise ValueError(f"`{name}={given[name]!r}` is not supported: {replacement}.")


def reject_unknown(strategy: type, given: Set[str]) -> None:
    constructors = [vars(c)["__init__"] for c in filter(_is_ours, strategy.__mro__) if "__init__" in vars(c)]
    own = {name: None for init in constructors for name in inspect.signature(init).parameters}
    valid = [name for name in own if name not in ("self", "kwargs")]
    for name in given - inspect.signature(check_stock_arguments).parameters.keys():
        if advice := advice_for(name, valid):
            raise TypeError(f"{strategy.__name__} has no argument `{name}`: {advice}.")
        hint = "".join(f" Did you mean `{close}`?" for close in difflib.get_close_matches(name, valid, 1))
        raise TypeError(f"{strategy.__name__} has no argument `{name}`.{hint} It takes: {', '.join(valid)}.")


def taken_by(base: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a base class's arguments from a constructor's `locals()`. Each repeats them, for editors' sake."""
    return {name: given[name] for name in inspect.signature(base).parameters if name != "kwargs"}


def document_inherited(strategy: type) -> None:
    """Complete the `Args:` of a strategy's docstring from its bases, so that `help` shows every argument."""
    if not _is_ours(strategy) or not strategy.__doc__:
        return
    entries: dict[str, str] = {}
    for cls in filter(_is_ours, reversed(strategy.__mro__)):
        section = inspect.cleandoc(cls.__doc__ or "").partition("\nArgs:")[2]
        entries |= {name: entry for entry, name in re.findall(r"(\n {4}\**(\w+):.*(?:\n {8}.*)*)", section)}
    summary = inspect.cleandoc(strategy.__doc__).partition("\nArgs:")[0].rstrip()
    names = inspect.signature(strategy).parameters
    strategy.__doc__ = f"{summary}\n\nArgs:{''.join(entries[name] for name in names)}"


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_dp.")


# What to use in place of the arguments of Lightning's strategies that ours do not have.
_CODECS = "use `compression`, such as 'bf16' or 'powersgd'"
_FROM_TRAINER = "choose devices with `Trainer(devices=...)`"
_WHOLE_WORLD = "all ranks form one data-parallel group"
_LEARNED_ORDER = "buckets follow the order in which gradients arrive; size them with `bucket_cap_mb`"

OF_DDP = {
    **dict.fromkeys(("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper"), _CODECS),
    "model_averaging_period": "use `DiLoCoStrategy(sync_every=..., outer_lr=1, outer_momentum=0)`",
    **dict.fromkeys(("device_ids", "output_device"), _FROM_TRAINER),
    "dim": "each rank gets whole batches from its own data loader",
    "init_sync": "rank 0's weights are always broadcast at the start",
    **dict.fromkeys(("process_group", "device_mesh"), _WHOLE_WORLD),
    "mixed_precision": "use `Trainer(precision=...)`",
    **dict.fromkeys(
        ("delay_all_reduce_named_params", "param_to_hook_all_reduce", "bucket_cap_mb_list"), _LEARNED_ORDER
    ),
}

_BY_ADVICE = {
    "give the device to `offload_optimizer` or `offload_parameters`": (
        "offload_optimizer_device offload_params_device remote_device"
    ),
    "use `offload_dir`": "nvme_path",
    "choose between `ZeROStrategy` and `BucketedDDPStrategy`": "zero_optimization",
    "use `bucket_cap_mb`, which is in MiB": "reduce_bucket_size allgather_bucket_size",
    "use `overlap`": "overlap_comm",
    "use `save_trainable_only`": "exclude_frozen_parameters",
    "see `optimizer_sharding`": "zero_allow_untested_optimizer",
    "use `activation_checkpointing_policy`": (
        "partition_activations cpu_checkpointing contiguous_memory_optimization "
        "synchronize_checkpoint_boundary"
    ),
    "give a `GradScaler` to Lightning's `MixedPrecision` plugin": (
        "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"
    ),
    "move its settings to `configure_optimizers()` and the `Trainer`": "config",
    "use `state_dict_type='sharded'`": "save_distributed_checkpoint",
    "leave it out, since it is not needed": (
        "load_full_weights logging_batch_size_per_gpu logging_level contiguous_gradients "
        "allgather_partitions reduce_scatter sub_group_size pin_memory max_in_cpu params_buffer_count "
        "params_buffer_size optimizer_buffer_count block_size queue_depth single_submit overlap_events "
        "thread_count data_parallel_size"
    ),
}


def advice_for(name: str, valid: Collection[str]) -> str | None:
    """Say what replaces an argument of `DeepSpeedStrategy` or `ModelParallelStrategy`, if that is `valid`."""
    advice = next((advice for advice, names in _BY_ADVICE.items() if name in names.split()), "")
    return advice if advice and set(re.findall(r"`([a-z_]+)[`=]", advice)) <= set(valid) else None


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
            keys = [key for key in sorted(group, key=str) if key not in ("params", "param_names")]
            lines += describe_values({key: group[key] for key in keys}, place)
    for number, config in enumerate(configs):
        title = f"scheduler {number} ({type(config.scheduler).__name__})"
        options = {"interval": config.interval, "frequency": config.frequency}
        if type(config.scheduler).__module__.startswith("torch."):  # another may well note its rank
            options |= {k: v for k, v in vars(config.scheduler).items() if isinstance(v, int | float)}
        lines += [title, *describe_values(options, f" in {title}")]
    return lines


def _spell(value: Any) -> str:
    """Write a value without addresses or devices, which differ between processes."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        return repr(value.item())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spell, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_spell, value)))}}}"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    return value.__name__ if isinstance(value, type) else f"<{type(value).__name__}>"
