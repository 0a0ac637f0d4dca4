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
from lightning_dp.strategies.pipeline import PipelineStrategy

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
            if isinstance(trainer.strategy, PipelineStrategy):  # It runs a window's backwards itself.
                trainer.strategy._weight_of = partial(_weight_on_host, self.key)
            else:
                self._window = WeightedWindow(trainer, self.key)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_setup(trainer)  # again, since the module's own `setup` may have chosen manual optimization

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
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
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
        device = trainer.strategy.root_device
        zeros = torch.zeros(3, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
        self.weight = self.unit = zeros[0]
        """The batch's loss, which Lightning divides by the window's length, is multiplied by their ratio."""
        self._given: float | Tensor = 0.0
        """The weight from `training_step`. It is a tensor only if reading it would make the host wait."""
        self._divisor: Tensor | None = None
        """It is None at the start of a window, and 0 if the batches so far had no weight."""
        self._own_sums = self._mean_sums = zeros
        """Σ w, Σ w·loss and the count of invalid weights in the window, on this rank and averaged."""
        self._invalid: Tensor | None = None
        self._position = 0
        self._has_narrow_range: bool | None = None
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        hooks.wrap(loop, "run", "weighted", self._run_batch, self.undo)
        hooks.wrap(loop, "_optimizer_step", "weighted", self._step_with_weighted_closure, self.undo)
        hooks.wrap(loop, "_training_step", "weighted", self._weight_loss, self.undo)
        hooks.wrap(trainer.strategy, "training_step", "weighted", self._read_weight, self.undo)

    @staticmethod
    def of(trainer: Trainer) -> "WeightedWindow | None":
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        return next((callback._window for callback in callbacks if isinstance(callback, WeightedLoss)), None)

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
            return (self._mean_sums[1] / self.unit).to(loss.dtype)

        step(batch_idx, weighted_closure)

    def _read_weight(self, step: hooks.Method, /, *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if output is not None and getattr(self._trainer.strategy, "has_batch", True):
            self._given = _weight_in(output, self._key)
        return output

    def _weight_loss(self, step: hooks.Method, kwargs: Any) -> ClosureResult:
        self._during_batch.close()  # an optimizer may call its closure several times
        self._given = 0.0  # which it stays on a rank without a batch or a loss
        if self._position == 0:
            self._divisor = None
        result: ClosureResult = step(kwargs)
        weight = self._add_to_sums(result.loss)
        is_last = not self._trainer.fit_loop._should_accumulate()
        if self._divisor is None or is_last or self._forecasts_at_every_batch():
            self._update_divisor(is_last)
        if (loss := result.closure_loss) is not None:
            factor = (weight / self.unit).to(loss.device, torch.promote_types(loss.dtype, torch.float32))
            result.closure_loss = loss * factor
            if isinstance(self._given, Tensor) or self._given == 0:
                self._drop_gradients_unless(weight > 0)
        return result

    def _add_to_sums(self, loss: Tensor | None) -> Tensor:
        """Count the batch and return its weight, on the device. An invalid weight counts as 0."""
        if isinstance(self._given, Tensor):
            given = self._given.to(self._own_sums)
        else:
            given = self._own_sums.new_full((), self._given)
        self.weight = weight = given.nan_to_num(0.0, 0.0, 0.0).clamp_(min=0)
        product = weight if loss is None else (weight * _plain_scalar(loss).to(weight)).where(weight > 0, 0)
        sums = torch.stack([weight, product, weight != given])
        self._own_sums = sums if self._divisor is None else self._own_sums + sums
        return weight

    def _update_divisor(self, is_last: bool) -> None:
        length = self._trainer.accumulate_grad_batches
        self._mean_sums = self._mean_over_ranks(self._own_sums)
        total, _, invalid = self._mean_sums
        old, self._divisor = self._divisor, total if is_last else total * (length / (self._position + 1))
        self.unit = _or_one(self._divisor) / length
        if old is not None:
            # After an exact divisor of 0 the gradients are 0, and any other factor could be infinite in fp16.
            used = old if self._forecasts_at_every_batch() else _or_one(old)
            self._multiply_gradients(used / _or_one(self._divisor))
        if not invalid.is_cpu:
            self._invalid = invalid if self._invalid is None else self._invalid + invalid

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

    def _multiply_gradients(self, factor: Tensor) -> None:
        strategy, params = self._trainer.strategy, self._parameters()
        if isinstance(strategy, BaseStrategy):
            strategy._multiply_gradients(params, factor)
        else:
            multiply([param.grad for param in params if param.grad is not None], factor)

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


def _weight_on_host(key: str, output: Any) -> float:
    return float(_weight_in({key: float(_weight_in(output, key))}, key))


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
