"""The `WeightedLoss` callback, which makes a step's gradient the weighted mean of its batches' gradients.

Note [The divisor]

A *window* is the batches of one optimizer step. The strategy averages over the ranks, so each loss must be
multiplied by w / D, where the *divisor* D is the window's total weight, averaged over the ranks. D is known
only after the last forward. Earlier batches use a forecast of it, which is the same on all ranks, and when
the divisor changes, each rank multiplies the gradients that it holds by old / new. So the last backward
already sends and leaves the final gradients, and nothing passes from one window to the next.

The forecast is made at the first batch. Where fp16 could overflow if that batch is much lighter than a later
one, it is made again at every batch, which keeps each factor w / D at or below the number of ranks.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_dp._compat.lightning import (
    ClosureResult,
    DDPStrategy,
    LightningModule,
    SingleDeviceStrategy,
    Trainer,
)
from lightning_dp.callbacks import base
from lightning_dp.callbacks.base import BaseCallback
from lightning_dp.comm.control import Op
from lightning_dp.engine.clipping import multiply
from lightning_dp.engine.registry import parameters_of
from lightning_dp.loop import hooks
from lightning_dp.strategies.async_dp import AsyncDPStrategy
from lightning_dp.strategies.base import BaseStrategy
from lightning_dp.strategies.diloco import DiLoCoStrategy

_HOOKS_THAT_AVERAGE = (*base.AVERAGING_HOOKS, "powerSGD_hook", "batched_powerSGD_hook")
_VALID_WEIGHT = "It must be one finite number, zero or more, such as the count of tokens in the loss."


class WeightedLoss(BaseCallback):
    """Weights each batch's loss, so that a step equals one on all its batches put together.

    `training_step` returns `{"loss": mean_loss, "weight": tokens}`. The step then uses Σ wᵢ∇lossᵢ / Σ wᵢ over
    all ranks and accumulated batches, before clipping. A batch of weight 0 adds nothing, even if its loss is
    NaN. It works under DDP, ZeRO and FSDP2, under Lightning's DDP and on one device.

    Args:
        key: The entry of `training_step`'s dict that holds the weight: a number or a tensor of one element.

    Attributes:
        key: The name of that entry.
    """

    def __init__(self, key: str = "weight") -> None:
        if not isinstance(key, str) or key == "loss":
            raise ValueError(f"`key` must name the entry that holds the weight, beside 'loss'; got {key!r}.")
        self.key = key
        self._window: WeightedWindow | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        base.require_own_trainer(self, trainer)
        if stage == "fit":
            _check_setup(trainer)
            self._stop()
            self._window = WeightedWindow(trainer, self.key)

    @override
    def on_validation_start(self, *_: Any) -> None:
        self._check_weights()

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        self._check_weights()

    @override
    def on_save_checkpoint(self, *_: Any) -> None:
        self._check_weights()

    @override
    def on_fit_end(self, *_: Any) -> None:
        self._stop()

    @override
    def on_exception(self, *_: Any) -> None:
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_window": None}

    def _check_weights(self) -> None:
        if self._window is not None:
            self._window.raise_if_any_was_invalid()

    def _stop(self) -> None:
        if self._window is not None:
            self._window.undo.close()
        self._window = None


class WeightedWindow:
    """Scales the losses and held gradients of the current optimizer step. See Note [The divisor]."""

    def __init__(self, trainer: Trainer, key: str) -> None:
        self.undo, self._during_batch = ExitStack(), ExitStack()
        self._trainer, self._key = trainer, key
        self._device = trainer.strategy.root_device
        self._dtype = torch.float32 if self._device.type == "mps" else torch.float64
        self.weight: float | Tensor = 0.0
        """This rank's weight in the current batch. It is a tensor only if reading it would take a sync."""
        self.divisor: Tensor | None = None
        """It is 0 while the window has no weight, and None before the first batch."""
        self._own_sums = self._mean_sums = torch.zeros(3, dtype=self._dtype, device=self._device)
        """Σ w, Σ w·loss and the count of invalid weights in the window, on this rank and averaged."""
        self._invalid: Tensor | None = None
        self._position = 0
        self._has_narrow_range: bool | None = None
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        hooks.wrap(loop, "run", "weighted", self._run_batch, self.undo)
        hooks.wrap(loop, "_optimizer_step", "weighted", self._step_with_weighted_closure, self.undo)
        hooks.wrap(loop, "_training_step", "weighted", self._weight_loss, self.undo)
        hooks.wrap(trainer.strategy, "training_step", "weighted", self._read_weight, self.undo)

    def raise_if_any_was_invalid(self) -> None:
        """Report the weights that could not be checked at once. This makes the host wait for the device."""
        invalid, self._invalid = self._invalid, None
        if invalid is not None and invalid > 0:
            raise ValueError(
                f"`training_step` has returned a negative, infinite or NaN '{self._key}' at or before step "
                f"{self._trainer.global_step}. {_VALID_WEIGHT}"
            )

    def _run_batch(self, run: hooks.Method, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        self._position = batch_idx % self._trainer.accumulate_grad_batches  # Lightning zeroes gradients at 0
        with self._during_batch:
            return run(optimizer, batch_idx, kwargs)

    def _step_with_weighted_closure(
        self, step: hooks.Method, batch_idx: int, closure: Callable[[], Tensor | None]
    ) -> None:
        """Give the optimizer the loss that belongs to the gradients, which a line search relies on."""

        def weighted_closure() -> Tensor | None:
            if (loss := closure()) is None:
                return None
            weight, weighted_loss, _ = self._mean_sums
            return (weighted_loss / _or_one(weight)).to(loss.dtype)

        step(batch_idx, weighted_closure)

    def _read_weight(self, step: hooks.Method, /, *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if output is not None and getattr(self._trainer.strategy, "has_batch", True):
            self.weight = _weight_in(output, self._key)
        return output

    def _weight_loss(self, step: hooks.Method, kwargs: Any) -> ClosureResult:
        self._during_batch.close()  # an optimizer may call its closure several times
        self.weight = 0.0  # which it stays on a rank without a batch or a loss
        result: ClosureResult = step(kwargs)
        weight, divisor = self._count(result.loss)
        if (loss := result.closure_loss) is not None:
            # Lightning has divided the loss by the window's length.
            factor = weight * self._trainer.accumulate_grad_batches / _or_one(divisor)
            result.closure_loss = loss * factor.to(
                loss.device, torch.promote_types(loss.dtype, torch.float32)
            )
            if isinstance(self.weight, Tensor) or self.weight == 0:
                self._drop_gradients_unless(weight > 0)
        return result

    @torch.no_grad()
    def _count(self, loss: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add the batch to the window's sums. Return its weight and the divisor to use, on the device."""
        length, is_last = (
            self._trainer.accumulate_grad_batches,
            not self._trainer.fit_loop._should_accumulate(),
        )
        if isinstance(self.weight, Tensor):
            given = self.weight.to(self._device, self._dtype)
        else:
            given = self._own_sums.new_full((), self.weight)
        weight = given.nan_to_num(0.0, 0.0, 0.0).clamp_(min=0)
        weighted_loss = weight if loss is None else weight * length * _plain_scalar(loss).to(weight)
        sums = torch.stack([weight, weighted_loss.where(weight > 0, 0), weight != given])
        if self._position == 0:
            self.divisor = None
        self._own_sums = sums if self.divisor is None else self._own_sums + sums
        if self.divisor is None or is_last or self._forecasts_at_every_batch():
            self._mean_sums = self._mean_over_ranks(self._own_sums)
            total, _, invalid = self._mean_sums
            divisor = total if is_last else total * length / (self._position + 1)
            if self.divisor is not None:
                multiply(self._held_gradients(), _or_one(self.divisor) / _or_one(divisor))
            self.divisor = divisor
            if not invalid.is_cpu:
                self._invalid = invalid if self._invalid is None else self._invalid + invalid
        return weight, self.divisor

    def _forecasts_at_every_batch(self) -> bool:
        """Whether gradients pass through fp16, or through a codec, before the window's last batch."""
        if self._has_narrow_range is None:
            trainer, config = self._trainer, getattr(self._trainer.strategy, "_config", None)
            tensors = chain(trainer.lightning_module.parameters(), trainer.lightning_module.buffers())
            self._has_narrow_range = (
                trainer.precision in ("16-mixed", "16-true", "transformer-engine-float16")
                or getattr(trainer.precision_plugin, "scaler", None) is not None
                or any(tensor.dtype == torch.float16 for tensor in tensors)
                or (config is not None and config.codec is not None and config.stage >= 2)
            )
        return self._has_narrow_range

    def _mean_over_ranks(self, values: Tensor) -> Tensor:
        """Tensor-parallel ranks repeat one another's values, which leaves a mean as it is."""
        strategy: Any = self._trainer.strategy
        if self._trainer.world_size == 1:
            return values
        if isinstance(strategy, BaseStrategy):
            assert strategy._transport is not None
            strategy._negotiate(Op.WEIGHT_LOSSES)
            mean = strategy._transport.allocate(len(values), values.dtype).copy_(values)
            strategy._transport.all_reduce(mean).wait()
            return mean
        total, group = values.clone(), strategy.model.process_group
        dist.all_reduce(total, group=group)
        return total / group.size()

    def _parameters(self) -> list[Tensor]:
        return list({id(p): p for o in self._trainer.optimizers for p in parameters_of(o)}.values())

    def _held_gradients(self) -> list[Tensor]:
        strategy, params = self._trainer.strategy, self._parameters()
        if isinstance(strategy, BaseStrategy):
            return strategy._held_gradients(params)
        return [param.grad for param in params if param.grad is not None]

    def _drop_gradients_unless(self, keep: Tensor) -> None:
        """A factor of 0 is not enough, since a backward through 0 / 0 gives NaN whatever it starts from."""
        for param in self._parameters():
            if not is_lazy(param) and param.requires_grad:
                self._during_batch.enter_context(param.register_hook(partial(_zero_unless, keep)))


@torch.compiler.disable
def _zero_unless(keep: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if isinstance(gradient, DTensor):
        local, shape, stride = gradient.to_local().where(keep, 0), gradient.shape, gradient.stride()
        return DTensor.from_local(
            local, gradient.device_mesh, gradient.placements, shape=shape, stride=stride
        )
    keep = keep.to(gradient.device)
    if gradient.is_sparse:
        gradient = gradient.clone()
        gradient._values().masked_fill_(~keep, 0)
        return gradient
    return gradient.where(keep, 0)


def _or_one(divisor: Tensor) -> Tensor:
    return divisor.where(divisor > 0, 1)


def _plain_scalar(value: Tensor) -> Tensor:
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach().reshape(())


def _weight_in(output: Any, key: str) -> float | Tensor:
    """Return the weight as a checked number, or as a tensor if it lies on an accelerator."""
    if not isinstance(output, Mapping) or key not in output:
        got = f"a dict of {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ValueError(
            f"WeightedLoss needs `training_step` to return {{'loss': mean_loss, '{key}': tokens}}, but it "
            f"returned {got}. `WeightedLoss(key=...)` reads another entry."
        )
    weight = output[key]
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex():
        weight = _plain_scalar(weight)
        if not weight.is_cpu:
            return weight
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        got = f"a tensor of shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise ValueError(f"`training_step` has returned {got} as '{key}'. {_VALID_WEIGHT}")
    return float(weight)


def _check_setup(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    name, others = type(strategy).__name__, "Use 'ldp_ddp', a ZeRO stage or 'ldp_fsdp2'"
    if sum(isinstance(callback, WeightedLoss) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
        raise ValueError(
            "The Trainer has several `WeightedLoss` callbacks, and a loss has one weight. Keep one."
        )
    if not trainer.lightning_module.automatic_optimization:
        _refuse(
            "under manual optimization, backward runs before `training_step` returns the weight",
            "Use automatic optimization",
        )
    if isinstance(strategy, AsyncDPStrategy | DiLoCoStrategy):
        _refuse(f"under {name}, no step waits for all ranks, so none knows their total weight", others)
    if not isinstance(strategy, DDPStrategy | SingleDeviceStrategy) or strategy.handles_gradient_accumulation:
        _refuse(f"it cannot reach the gradients that {name} accumulates", others)
    hook = getattr(strategy, "_ddp_comm_hook", None)
    if hook is not None and getattr(hook, "__name__", None) not in _HOOKS_THAT_AVERAGE:
        _refuse("it cannot tell that this `ddp_comm_hook` averages over all ranks", "Remove the hook")


def _refuse(cause: str, way_out: str) -> None:
    raise ValueError(
        f"WeightedLoss cannot weight the losses here: {cause}. {way_out}, or remove the callback."
    )
