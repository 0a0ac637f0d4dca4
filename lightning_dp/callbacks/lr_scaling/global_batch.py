"""The samples behind one optimizer step, and the accumulation that a stated global batch needs."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from lightning_dp.callbacks.batch_size import has_accumulation_schedule, loader_batch_size, ranks_per_step
from lightning_dp.callbacks.lr_scaling.wrapping import wrap
from lightning_dp.strategies._lightning import Trainer


class GlobalBatch:
    def __init__(self, batch_size: int | None, wanted: int | None) -> None:
        self.ranks = 1
        self.per_rank = float(batch_size or 0)
        """The mean over the ranks."""
        self._given, self._wanted = batch_size, wanted
        self._derived = 1
        self._loaded_at: float | None = None

    def follow(self, trainer: Trainer, undo: ExitStack) -> None:
        """Act as soon as a loader exists, which `estimated_stepping_batches` makes happen very early."""
        self.ranks, self._loaded_at = ranks_per_step(trainer), None
        if self._wanted is not None and has_accumulation_schedule(trainer):
            raise ValueError(
                "`LRScaling(global_batch_size=...)` and `GradientAccumulationScheduler` both set the "
                "accumulation. Drop `global_batch_size`: the rate then follows the scheduler."
            )
        if self._given is not None:
            self._derive_accumulation(trainer)
        elif self._wanted is not None and trainer.strategy.handles_gradient_accumulation:
            raise ValueError(
                f"{type(trainer.strategy).__name__} fixes the accumulation before there is a data loader. "
                "Pass `LRScaling(batch_size=...)`, the samples in one batch on one rank."
            )
        else:
            wrap(trainer.fit_loop, "setup_data", partial(self._load, trainer), undo)

    def size(self, trainer: Trainer) -> float:
        return self.per_rank * self.ranks * trainer.accumulate_grad_batches

    def _load(self, trainer: Trainer, setup_data: Callable[[], None]) -> None:
        loop = trainer.fit_loop
        was_missing = loop._combined_loader is None  # the tuner drops it to try another size
        setup_data()
        is_new = was_missing or self._loaded_at != loop._last_train_dl_reload_epoch
        if loop._combined_loader is not None and is_new:
            self._loaded_at = loop._last_train_dl_reload_epoch
            self.per_rank = self._mean_batch_size(trainer)
            self._derive_accumulation(trainer)

    def _mean_batch_size(self, trainer: Trainer) -> float:
        size = loader_batch_size(trainer) or math.nan
        if self.ranks > 1:  # ranks whose loaders differ must still get one rate
            own = torch.tensor([size, 1], dtype=torch.float32, device=trainer.strategy.root_device)
            total, count = trainer.strategy.reduce(own, reduce_op="sum").tolist()
            size = total / count
        if math.isnan(size):
            raise ValueError(
                "LRScaling cannot tell the batch size from the training data loader. Pass "
                "`LRScaling(batch_size=...)`, the samples in one batch on one rank."
            )
        return size

    def _derive_accumulation(self, trainer: Trainer) -> None:
        if self._wanted is None:
            return
        per_pass = round(self.per_rank * self.ranks)
        passes, rest = divmod(self._wanted, per_pass)
        stated, parts = f"`global_batch_size={self._wanted}`", f"{self.per_rank:g} on {self.ranks} ranks"
        if rest:
            nearest = " or ".join(str(count * per_pass) for count in (passes, passes + 1) if count)
            raise ValueError(
                f"{stated} is not a multiple of {per_pass}, which is a batch of {parts}. Use {nearest}, or "
                "another batch size for the loader."
            )
        if passes > 1 and not trainer.lightning_module.automatic_optimization:
            raise ValueError(
                f"{stated} needs {passes} accumulated batches of {parts}, and Lightning does not accumulate "
                "under manual optimization. Accumulate in `training_step`, and pass the samples that one "
                "rank gives to a step as `LRScaling(batch_size=...)`."
            )
        if trainer.accumulate_grad_batches not in (1, passes, self._derived):
            raise ValueError(
                f"{stated} needs {passes} accumulated batches of {parts}, but the Trainer has "
                f"`accumulate_grad_batches={trainer.accumulate_grad_batches}`. Drop one of the two."
            )
        trainer.accumulate_grad_batches = self._derived = passes
