"""The `GradientNoiseScale` callback, which estimates S / |G|² (McCandlish et al., arXiv 1812.06162).

Note [The estimator]

A step adds up n gradients g_i, one for each rank and micro-batch that had data, of b_i samples each. They
are independent, with mean G and a covariance whose trace is S / b_i. Unbiased estimates are

    |G|² ≈ (|Σ g_i|² - Σ |g_i|²) / (n·(n - 1))        S ≈ (Σ |g_i|² - n·|G|²) / Σ (1 / b_i)

For equal batches these are the usual formulas, with a local batch b and a global one of n·b.

With `WeightedLoss` the step adds up w_i·g_i, and a batch counts as a number of samples that is proportional
to its weight. Then n·(n - 1) becomes (Σ w_i)² - Σ w_i², the other n becomes Σ w_i², and Σ (1 / b_i) becomes
(Σ w_i)² / Σ b_i.
"""

import math
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import LightningModule, Trainer
from lightning_dp._values import Count, NoneWord
from lightning_dp.callbacks import base
from lightning_dp.callbacks.base import BaseCallback
from lightning_dp.callbacks.weighted_loss import WeightedWindow
from lightning_dp.comm.codecs.formats import BF16, FP16
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.onebit_adam import OneBitAdam
from lightning_dp.strategies.base import BaseStrategy

_NO_SIZE = (
    "cannot tell the batch size from the training data loader. Pass `GradientNoiseScale(batch_size=...)`, "
    "the samples in one batch on one rank"
)


class GradientNoiseScale(BaseCallback):
    """Logs `gradient_noise_scale`: the global batch, in samples, beyond which a larger one gains little.

    It compares each rank's and micro-batch's gradient norm with the norm of their sum, so a step needs two or
    more gradients, from several ranks or from accumulation. The logged value is NaN while there is no
    estimate.

    Args:
        decay: The decay of the moving averages of noise and signal, which span about 1 / (1 - decay)
            estimates. Raise it to 0.999 if the noise scale is far above the global batch.
        every_n_steps: The optimizer steps between estimates.
        batch_size: The samples in one batch on one rank. By default it is read from the loader.

    Attributes:
        noise_scale: The latest estimate, or None while noise hides the gradient.
        decay: The decay of the moving averages.
        every_n_steps: The optimizer steps between estimates.
        batch_size: The given batch size, or None if it is read from the loader.
    """

    def __init__(
        self, decay: float = 0.99, every_n_steps: Count = 1, *, batch_size: Count | NoneWord | None = None
    ) -> None:
        self.decay = _values.fraction("decay", decay)
        self.every_n_steps = _values.count("every_n_steps", every_n_steps, 1)
        self.batch_size = _values.optional_count("batch_size", batch_size, 1)
        self._averages = _zero_averages()
        """The moving averages of S and |G|². The bias from starting at zero cancels in their ratio."""
        self._estimator: StepEstimator | None = None

    @property
    def noise_scale(self) -> float | None:
        """The latest estimate, or None while noise hides the gradient."""
        value = float(self._ratio())
        return None if math.isnan(value) else value

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        base.require_own_trainer(self, trainer)
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint is loaded later
            self._averages = _zero_averages()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._estimator = StepEstimator(trainer, self.batch_size, self.every_n_steps)

    @override
    def on_train_epoch_start(self, *_: Any) -> None:
        if self._estimator is not None:
            self._estimator.start_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        if self._estimator is not None:
            self._estimator.start_batch(batch)

    @override
    def on_before_zero_grad(self, *_: Any) -> None:
        if self._estimator is not None:
            self._estimator.start_step()

    @override
    def on_before_backward(self, *_: Any) -> None:
        if self._estimator is not None:
            self._estimator.before_backward()

    @override
    def on_after_backward(self, *_: Any) -> None:
        """Here the gradients are averaged, and nothing has unscaled or clipped them yet."""
        if self._estimator is not None:
            self._estimator.after_backward()

    @override
    def on_before_optimizer_step(self, *_: Any) -> None:
        if self._estimator is not None and (estimate := self._estimator.finish_step()) is not None:
            averages = self._averages.to(estimate)
            # An overflow, or a step with one gradient, leaves the averages as they are.
            updated = averages.lerp(estimate, 1 - self.decay)
            self._averages = updated.where(estimate.isfinite().all(), averages)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not trainer.barebones:
            pl_module.log("gradient_noise_scale", self._ratio(), on_step=True, on_epoch=False, batch_size=1)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        if trainer.is_global_zero and (value := self.noise_scale) is not None:
            size = f"about {value:.4g} samples" if value > 0 else "too small to measure at this batch size"
            print(f"GradientNoiseScale: the critical batch size is {size}.")
        elif trainer.is_global_zero:
            print("GradientNoiseScale: no estimate. Train longer, with a larger global batch or `decay`.")

    @override
    def on_exception(self, *_: Any) -> None:
        self._stop()

    @override
    def state_dict(self) -> dict[str, Any]:
        return dict(zip(("noise", "signal"), self._averages.tolist(), strict=True))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averages = _zero_averages().new_tensor([state_dict["noise"], state_dict["signal"]])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_estimator": None, "_averages": self._averages.cpu()}

    def _ratio(self) -> Tensor:
        noise, signal = self._averages
        return (noise.clamp(min=0) / signal).where(signal > 0, math.nan)

    def _stop(self) -> None:
        if self._estimator is not None:
            self._estimator.local_norms.close()
        self._estimator = None


def _zero_averages() -> Tensor:
    return torch.zeros(2, dtype=torch.float32, device="cpu")


class StepEstimator:
    """Turns the backwards of one optimizer step into an estimate. See Note [The estimator]."""

    def __init__(self, trainer: Trainer, batch_size: int | None, every_n_steps: int) -> None:
        self.local_norms = LocalGradientNorms(trainer.strategy.root_device)
        self._trainer = trainer
        self._averaging = GradientAveraging(trainer)
        self._weighting = WeightedWindow.of(trainer)
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._given_size, self._every_n_steps = batch_size, every_n_steps
        if (size := batch_size or base.loader_batch_size(trainer)) is None:
            raise ValueError(f"GradientNoiseScale {_NO_SIZE}.")
        self._full_size = self._samples = float(size)
        self._is_batch_first: bool | None = None
        self._sums: Tensor | None = None
        """This rank's Σ |w_i·g_i|², Σ w_i, Σ w_i², Σ (1 / b_i) and Σ b_i, if this step is measured."""
        self._estimate: Tensor | None = None
        self._backwards = self._backwards_in_batch = self._optimizers_stepped = 0
        self._is_first_step = True
        self._warned: set[str] = set()
        check_setup(trainer, self._averaging.ranks)
        if self._is_manual:
            self.start_step()

    def start_step(self, steps_ahead: int = 0) -> None:
        """Begin a new estimate, if one is due. Call it when the gradients start from zero."""
        self._sums, self._backwards = None, 0
        step = (self._trainer.global_step + steps_ahead) // len(self._trainer.optimizers)
        if step % self._every_n_steps == 0:
            self._sums = torch.zeros(5, dtype=torch.float32, device=self._trainer.strategy.root_device)

    def start_epoch(self) -> None:
        """Read the batch size again, since the loader may have been reloaded."""
        self._full_size = self._given_size or base.loader_batch_size(self._trainer) or math.nan
        if math.isnan(self._full_size):
            self._warn(f"it {_NO_SIZE}")

    def start_batch(self, batch: Any) -> None:
        """Count the samples of a short batch, if the first batch showed that dimension 0 counts samples."""
        self._backwards_in_batch, self._samples = 0, self._full_size
        length = next((len(x) for x in tree_leaves(batch) if isinstance(x, Tensor) and x.ndim), None)
        if self._is_batch_first is None:
            self._is_batch_first = length == self._samples
        if self._is_batch_first and length and not math.isnan(self._full_size):
            self._samples = length

    def before_backward(self) -> None:
        averaging = self._averaging
        if averaging.is_asynchronous and all(leaf.grad is None for leaf in averaging.leaves()):
            self.start_step()  # a fast rank starts several gradients in one step
        self._backwards, self._backwards_in_batch = self._backwards + 1, self._backwards_in_batch + 1
        if self._optimizers_stepped:
            self._warn("only some of the optimizers have stepped, so the losses may differ")
            self._sums, self._estimate, self._optimizers_stepped = None, None, 0
        if self._sums is None:
            return
        if self._is_manual and self._backwards_in_batch > 1:
            self._warn("a batch has several backwards, whose losses may differ")
            self._sums.fill_(math.nan)  # still sent, since another rank may have had only one
        self.local_norms.register_hooks(averaging.leaves())

    @torch.no_grad()
    def after_backward(self) -> None:
        if (sums := self._sums) is None:
            return
        trainer, averaging, square = self._trainer, self._averaging, self.local_norms.collect()
        weighting = self._weighting
        weight, unit = (1.0, 1.0) if weighting is None else (weighting.weight, weighting.unit)
        if square is not None and getattr(trainer.strategy, "has_batch", True):
            terms = (square * unit**2, weight, weight**2, 1 / self._samples, self._samples)
            for total, term in zip(sums, terms, strict=True):
                total.add_(term)
        self._estimate = None
        if not self._may_be_last_backward():
            return
        totals, square_of_sum = averaging.totals(sums)
        squares, weights, square_weights, inverse_sizes, sizes = totals / averaging.tensor_parallel_ranks
        pairs = weights.square() - square_weights
        pairs = pairs.where(pairs > 1e-4 * square_weights, math.nan)  # one gradient leaves only rounding
        signal = (square_of_sum * unit**2 - squares) / pairs
        spread = inverse_sizes if weighting is None else weights.square() / sizes
        noise = (squares - square_weights * signal) / spread
        self._estimate = torch.stack([noise, signal]).float() / self._loss_factor(sums).square()

    def finish_step(self) -> Tensor | None:
        """Return S and |G|² when the last optimizer steps. They are not finite if the step is unusable."""
        self._optimizers_stepped = (self._optimizers_stepped + 1) % len(self._trainer.optimizers)
        if self._optimizers_stepped:
            return None
        if self._is_manual and self._is_first_step and self._backwards * self._averaging.ranks < 2:
            self._warn("it needs two or more gradients from `manual_backward`, over ranks or batches")
        estimate, self._estimate, self._sums, self._is_first_step = self._estimate, None, None, False
        if self._is_manual:
            self.start_step(steps_ahead=1)
        return estimate

    def _may_be_last_backward(self) -> bool:
        if self._averaging.is_asynchronous:
            return self._backwards == self._trainer.accumulate_grad_batches
        if self._is_manual:
            return not self._averaging.is_deferred()
        return not self._trainer.fit_loop._should_accumulate()

    def _loss_factor(self, like: Tensor) -> Tensor:
        """Return what Lightning has multiplied the loss by, which may change from step to step."""
        factor = like.new_full((), 1 / self._trainer.accumulate_grad_batches)
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return factor if scaler is None else scaler.scale(factor)

    def _warn(self, cause: str) -> None:
        """Warn once for each cause. A problem that shows only in mid-run must not end the run."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"GradientNoiseScale leaves out this step and any like it: {cause}.", stacklevel=1)


class GradientAveraging:
    """Hides how each strategy averages gradients: which tensors get them, and how to take their norm."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._strategy: Any = trainer.strategy
        self._is_ours = isinstance(trainer.strategy, BaseStrategy)
        self.is_asynchronous = hasattr(trainer.strategy, "gradients_per_step")
        """Asynchronous ranks may hold different weights, so each rank estimates alone."""
        self.ranks = 1 if self.is_asynchronous else base.ranks_per_step(trainer)
        self.tensor_parallel_ranks = max(1, trainer.world_size // base.data_parallel_ranks(trainer))
        self._processes = self.ranks * self.tensor_parallel_ranks
        model: Any = trainer.model
        units: list[Any] = FullyShardedDataParallel.fsdp_modules(model)
        self._flat_units = [unit for unit in units if unit._flat_param is not None]

    def leaves(self) -> list[Tensor]:
        """Return the tensors that autograd gives this rank's gradients to. Call it after the forward."""
        params = self._parameters()
        if self._flat_units:
            params = [unit._flat_param for unit in self._flat_units]
        elif not self._is_ours:  # `fully_shard` runs hooks on the unsharded parameters, not on the shards
            unsharded = _unsharded_parameters(self._trainer.lightning_module)
            params = [unsharded.get(id(param), param) for param in params]
        return [p for p in params if not is_lazy(p) and p.requires_grad]

    def is_deferred(self) -> bool:
        """Return whether this backward ran under `no_sync`."""
        if (engine := getattr(self._strategy, "_engine", None)) is not None:
            return bool(engine.is_accumulating)
        return not getattr(self._strategy.model, "require_backward_grad_sync", True)

    def totals(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vector `local` summed over the ranks, and the squared norm of their summed gradients."""
        strategy, optimizers = self._strategy, self._trainer.optimizers
        if self._is_ours and (self._processes > 1 or getattr(strategy, "_engine", None) is not None):
            norms = [strategy.gradient_norm(o) for o in optimizers]  # negotiates for the all-reduce below
            if self._processes > 1:
                local = strategy._transport.allocate(len(local), local.dtype).copy_(local)
                strategy._transport.all_reduce(local).wait()
            return local * self._processes, _sum_of_squares(norms, local.device) * self.ranks**2
        square = _sum_of_squares([_norm(*part) for part in self._averaged_gradients()], local.device)
        both = torch.cat([local, square.view(1) / self._processes])
        if self._processes > 1:
            dist.all_reduce(both)
        return both[:-1], both[-1] * self.ranks**2

    def _parameters(self) -> list[Tensor]:
        return list({id(p): p for o in self._trainer.optimizers for p in parameters_of(o)}.values())

    def _averaged_gradients(self) -> Iterable[tuple[Tensor, int]]:
        for unit in self._flat_units:
            if unit._flat_param.grad is not None:
                yield unit._flat_param.grad, unit.world_size if unit._handle.uses_sharded_strategy else 1
        for param in () if self._flat_units else self._parameters():
            if param.grad is not None:
                yield _local_part(param.grad)


class LocalGradientNorms:
    """Takes the norm of each gradient as backward produces it, before accumulation and all-reduce."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._hooks = ExitStack()
        self._norms: dict[int, Tensor] = {}
        self._split_leaves: set[int] = set()
        """Leaves that get several gradients in one backward, like tied weights in reentrant checkpoints."""
        self._sums: dict[int, Tensor] = {}
        self._has_missed_a_part = False

    def register_hooks(self, leaves: list[Tensor]) -> None:
        """Hook one backward only, since `torch.autograd.grad` in a forward would call the hooks too."""
        self.close()
        for leaf in leaves:
            self._hooks.enter_context(leaf.register_hook(partial(self._on_gradient, id(leaf))))

    def collect(self) -> Tensor | None:
        """Return the squared norm (true once averaged over tensor-parallel ranks), or None if no gradient."""
        norms = [*self._norms.values(), *(_norm(*_local_part(total)) for total in self._sums.values())]
        nan_if_incomplete = math.nan if self._has_missed_a_part else 0.0
        self.close()
        return _sum_of_squares(norms, self._device) + nan_if_incomplete if norms else None

    def close(self) -> None:
        self._hooks.close()
        self._norms, self._sums, self._has_missed_a_part = {}, {}, False

    @torch.compiler.disable
    @torch.no_grad()
    def _on_gradient(self, key: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if key in self._sums:
            self._sums[key] = _dense_full(self._sums[key]) + _dense_full(gradient)
        elif key in self._split_leaves:
            self._sums[key] = gradient.clone()
        elif key in self._norms:  # norms do not add up, so from the next backward on, sum the gradients
            self._split_leaves.add(key)
            self._has_missed_a_part = True
        else:
            self._norms[key] = _norm(*_local_part(gradient))


def _local_part(gradient: Tensor) -> tuple[Tensor, int]:
    """Return this rank's values, and the number of distinct shards that the tensor has."""
    if not isinstance(gradient, DTensor):
        return gradient.coalesce()._values() if gradient.is_sparse else gradient, 1
    placements = [Replicate() if placement.is_partial() else placement for placement in gradient.placements]
    mesh = gradient.device_mesh
    shards = math.prod(mesh.size(axis) for axis, p in enumerate(placements) if not p.is_replicate())
    if tuple(placements) != gradient.placements:
        gradient = gradient.redistribute(placements=placements)
    return gradient._local_tensor, shards


def _norm(part: Tensor, shards: int) -> Tensor:
    """Return a shard's norm, weighted so that its mean square over the ranks is the full squared norm."""
    norm = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
    return norm if shards == 1 else norm * math.sqrt(shards)


def _sum_of_squares(norms: list[Tensor], device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=torch.float32, device=device)
    return torch.stack([zero, *(norm.to(zero) for norm in norms)]).square().sum()


def _dense_full(gradient: Tensor) -> Tensor:
    return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.to_dense()


def _unsharded_parameters(model: nn.Module) -> dict[int, Tensor]:
    states = (module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule))
    groups = (state._fsdp_param_group for state in states if state._fsdp_param_group is not None)
    params = (param for group in groups for param in group.fsdp_params)
    return {id(p.sharded_param): p._unsharded_param for p in params if hasattr(p, "_unsharded_param")}


def check_setup(trainer: Trainer, ranks: int) -> None:
    """Refuse set-ups that would give a wrong estimate, or none. `ranks` is how many average gradients."""
    strategy: Any = trainer.strategy
    module = trainer.lightning_module
    params = [id(p) for optimizer in trainer.optimizers for p in set(parameters_of(optimizer))]
    if len(set(params)) < len(params):
        _refuse("it follows one loss, and two optimizers share a parameter", "Give each parameter to one")
    if strategy.handles_gradient_accumulation or hasattr(strategy, "pipeline_parallel_size"):
        _refuse(f"{type(strategy).__name__} hides the gradients", "Use `strategy='ldp_zero2'`")
    may_accumulate = base.has_accumulation_schedule(trainer) or not module.automatic_optimization
    if ranks * trainer.accumulate_grad_batches == 1 and not may_accumulate:
        _refuse(
            "it compares two or more gradients at the same weights, and a step here has one",
            "Accumulate gradients, as with `accumulate_grad_batches=2`, or average them over two ranks or "
            "more with a synchronous strategy (under DiLoCo, `replica_size=2`)",
        )
    if ranks == 1:
        return
    codec = getattr(getattr(strategy, "_config", None), "codec", None)
    if codec is not None and type(codec) not in (BF16, FP16):
        _refuse(
            f"{codec!r} adds noise of its own", "Measure in a short run without `compression`, or in 'bf16'"
        )
    hook = getattr(strategy, "_ddp_comm_hook", None)
    if hook is not None and getattr(hook, "__name__", None) not in base.AVERAGING_HOOKS:
        _refuse("`ddp_comm_hook` changes the averaged gradient", "Measure in a short run without it")
    if any(isinstance(optimizer, OneBitAdam) and optimizer.compressed for optimizer in trainer.optimizers):
        _refuse("OneBitAdam shares no gradient after its warm-up", "Measure in a short run with AdamW")
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    if local := [name for name, p in module.named_parameters() if name in ignored and p.requires_grad]:
        _refuse(f"the gradient of '{local[0]}' is not averaged", "Measure on one device, with accumulation")


def _refuse(cause: str, way_out: str) -> None:
    raise ValueError(f"GradientNoiseScale cannot estimate here: {cause}. {way_out}, or remove the callback.")
