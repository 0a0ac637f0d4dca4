"""What needs all ranks in every step, and so cannot be asynchronous."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_dp.comm.groups import count_users_collectives
from lightning_dp.replicas.versions.ledger import Rules
from lightning_dp.replicas.versions.plane import VersionPlane
from lightning_dp.strategies._lightning import DataLoaderIterDataFetcher, Trainer

_INSTEAD = "`strategy='ldp_ddp'`"


def check_fit(trainer: Trainer, rules: Rules) -> None:
    module = trainer.lightning_module
    if rules.quorum < 1:
        raise ValueError(
            f"`backup_workers={rules.backup_workers}` leaves no gradient for a step of {rules.world_size} "
            "ranks. Lower it, or raise `Trainer(devices=..., num_nodes=...)`."
        )
    if not module.automatic_optimization:
        raise ValueError(
            "`AsyncDPStrategy` cannot serve manual optimization: a rank steps on other ranks' gradients, "
            f"also when it runs no `training_step`. Use {_INSTEAD}, or `'ldp_diloco'` to wait less often."
        )
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise ValueError(
            "`AsyncDPStrategy` cannot serve SyncBatchNorm, which waits for every rank in every forward. Use "
            f"plain BatchNorm with `Trainer(sync_batchnorm=False)`, or {_INSTEAD}."
        )


def check_optimizer(trainer: Trainer) -> None:
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise second_evaluation(optimizer)
        params = (param for group in optimizer.param_groups for param in group["params"])
        if any(param.requires_grad and param.itemsize < 4 for param in params):
            raise ValueError(
                "`AsyncDPStrategy` keeps no fp32 master weights, so small updates to 16-bit parameters "
                f"would be lost. Use fp32 parameters with `Trainer(precision='bf16-mixed')`, or {_INSTEAD}."
            )


def require_batches(fetcher: Any) -> None:
    if isinstance(fetcher, DataLoaderIterDataFetcher):
        raise ValueError(
            "`AsyncDPStrategy` decides which rank gets which batch, so it cannot serve "
            f"`training_step(dataloader_iter)`. Take a `batch`, or use {_INSTEAD}."
        )


def second_evaluation(optimizer: object) -> Exception:
    return ValueError(
        f"{type(optimizer).__name__} evaluates the loss several times a step, and `AsyncDPStrategy` has one "
        f"gradient for it. Use another optimizer, or {_INSTEAD}."
    )


def new_parameters() -> Exception:
    return RuntimeError(
        "The optimizer has parameters that did not exist when the epoch began, which `AsyncDPStrategy` "
        f"cannot serve. Create them by `on_train_epoch_start`, frozen if need be, or use {_INSTEAD}."
    )


def unrepeatable_write(hook: str) -> Exception:
    return RuntimeError(
        f"`{hook}` has changed frozen weights for a batch that only this rank had, so the models would "
        "differ. Under `AsyncDPStrategy`, make such a change in `on_before_optimizer_step` or "
        "`optimizer_step`, which all ranks run once a step."
    )


def warn_of_private_data() -> None:
    warnings.warn(
        "Each rank can load only its own batches, so an epoch lasts until the slowest has finished them. "
        "Fast ranks can take those over if there is one plain `DataLoader` with Lightning's sampler or a "
        "`DistributedSampler`. Or else train to `max_steps`, on more data than that needs.",
        stacklevel=1,
    )


@contextmanager
def on_one_rank(trainer: Trainer, plane: VersionPlane, rules: Rules) -> Iterator[None]:
    """Around forward and backward, which the ranks run different numbers of times."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]

    def settings() -> list[Any]:
        rates = [group["lr"] for group in groups if isinstance(group.get("lr"), float)]
        return [*rates, sum(param._version for group in groups for param in group["params"])]

    collectives, before = count_users_collectives(), settings()
    with plane.alone(_collective_in_a_step):
        yield
    if count_users_collectives() != collectives:  # one that was made from C++
        raise _collective_in_a_step("torch.distributed")
    if not rules.is_synchronous and settings() != before:
        raise RuntimeError(
            "`training_step` changes weights or learning rates, and under `AsyncDPStrategy` a slow rank "
            f"skips it in some steps. Make the change in `on_train_batch_start`, or use {_INSTEAD}."
        )


def _collective_in_a_step(doing: str) -> Exception:
    return RuntimeError(
        f"`training_step` or a backward hook makes a call that needs all ranks ('{doing}'), and under "
        "`AsyncDPStrategy` they run different numbers of batches. Use `self.log(..., sync_dist=True)`, make "
        f"the call in `on_before_optimizer_step` or at the epoch's end, or use {_INSTEAD}."
    )
