"""Checks of constructor arguments, those of Lightning's `DDPStrategy` included."""

import difflib
import inspect
from collections.abc import Set
from typing import Any

from lightning_dp import _values
from lightning_dp.strategies import replacements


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
    for name, replacement in replacements.OF_DDP.items():
        if _values.optional(given[name]) != defaults[name].default:
            raise ValueError(f"`{name}={given[name]!r}` is not supported: {replacement}.")


def reject_unknown(strategy: type, given: Set[str]) -> None:
    constructors = [
        vars(cls)["__init__"] for cls in strategy.__mro__ if _is_ours(cls) and "__init__" in vars(cls)
    ]
    own = {name: None for init in constructors for name in inspect.signature(init).parameters}
    valid = [name for name in own if name not in ("self", "kwargs")]
    for name in given - inspect.signature(check_stock_arguments).parameters.keys():
        if advice := replacements.advice_for(name, valid):
            raise TypeError(f"{strategy.__name__} has no argument `{name}`: {advice}.")
        hint = "".join(f" Did you mean `{close}`?" for close in difflib.get_close_matches(name, valid, 1))
        raise TypeError(f"{strategy.__name__} has no argument `{name}`.{hint} It takes: {', '.join(valid)}.")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_dp.")
