"""Show the schedule's rates to the code that derives rates, and the scaled ones to the code that logs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from lightning_dp.callbacks.lr_scaling.derived import as_plain, without_scaled_rates
from lightning_dp.callbacks.lr_scaling.rates import Rates
from lightning_dp.strategies._lightning import (
    BaseFinetuning,
    Callback,
    LearningRateMonitor,
    StochasticWeightAveraging,
)

_STEPS = ("step", "step_update")  # timm's schedulers have both


def wrap(instance: object, name: str, around: Callable[..., Any], undo: ExitStack) -> None:
    """Call `around(method, ...)` in place of a method. A strategy may take its own override off first."""
    fields = vars(instance)
    before, wrapper = fields.get(name), partial(around, getattr(instance, name))
    fields[name] = wrapper

    @undo.callback
    def restore() -> None:
        if fields.get(name) is wrapper:
            del fields[name]
            if before is not None:
                fields[name] = before


def kept_schedulers(owners: Iterable[object]) -> list[LRScheduler]:
    """Those that the user keeps in an attribute, alone or in a container, to step them by hand."""
    found = []
    for value in (value for owner in owners for value in vars(owner).values()):
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found += [item for item in items if isinstance(item, LRScheduler)]
    return found


def wrap_scheduler(scheduler: Any, rates: Rates, undo: ExitStack) -> None:
    wrappers: dict[str, Callable[..., Any]] = dict.fromkeys(_STEPS, rates.call_unscaled)
    wrappers |= {"get_last_lr": partial(_rates_in_force, scheduler), "state_dict": _without_wrappers}
    for name, around in wrappers.items():
        if hasattr(scheduler, name):
            wrap(scheduler, name, around, undo)


def wrap_optimizer(optimizer: Any, undo: ExitStack) -> None:
    if hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
        undo.enter_context(
            optimizer.register_state_dict_post_hook(lambda _, packed: without_scaled_rates(packed))
        )


def wrap_callbacks(
    callbacks: Iterable[Callback], rates: Rates, refresh: Callable[[], None], undo: ExitStack
) -> None:
    """So that their place in the Trainer's list does not matter."""

    def refreshed(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        refresh()
        hook(*args, **kwargs)

    for callback in callbacks:
        if isinstance(callback, BaseFinetuning | StochasticWeightAveraging):
            wrap(callback, "on_train_epoch_start", rates.call_unscaled, undo)
        elif isinstance(callback, LearningRateMonitor):
            for name in ("on_train_epoch_start", "on_train_batch_start"):
                wrap(callback, name, refreshed, undo)


def _rates_in_force(scheduler: Any, _: object) -> list[Any]:
    return [as_plain(group["lr"] * 1) for group in scheduler.optimizer.param_groups]  # a tensor is copied


def _without_wrappers(state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A scheduler's state is all of its attributes."""
    return {k: v for k, v in state_dict().items() if k not in (*_STEPS, "get_last_lr", "state_dict")}
