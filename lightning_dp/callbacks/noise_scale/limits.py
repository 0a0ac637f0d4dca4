"""The set-ups whose gradients would give a wrong noise scale, or none."""

from typing import Any

from lightning_dp.callbacks.batch_size import has_accumulation_schedule
from lightning_dp.comm.codecs.formats import BF16, FP16
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.onebit_adam import OneBitAdam
from lightning_dp.strategies._lightning import Trainer

_FAITHFUL_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


def check_setup(trainer: Trainer, ranks: int) -> None:
    """`ranks` average their gradients in backward."""
    strategy: Any = trainer.strategy
    module = trainer.lightning_module
    params = [id(p) for optimizer in trainer.optimizers for p in set(parameters_of(optimizer))]
    if len(set(params)) < len(params):
        _refuse("it follows one loss, and two optimizers share a parameter", "Give each parameter to one")
    if strategy.handles_gradient_accumulation:
        _refuse(f"{type(strategy).__name__} hides the gradients", "Use `strategy='ldp_zero2'`")
    may_accumulate = has_accumulation_schedule(trainer) or not module.automatic_optimization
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
    if hook is not None and getattr(hook, "__name__", None) not in _FAITHFUL_HOOKS:
        _refuse("`ddp_comm_hook` changes the averaged gradient", "Measure in a short run without it")
    if any(isinstance(optimizer, OneBitAdam) and optimizer.compressed for optimizer in trainer.optimizers):
        _refuse("OneBitAdam shares no gradient after its warm-up", "Measure in a short run with AdamW")
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    if local := [name for name, p in module.named_parameters() if name in ignored and p.requires_grad]:
        _refuse(f"the gradient of '{local[0]}' is not averaged", "Measure on one device, with accumulation")


def _refuse(cause: str, way_out: str) -> None:
    raise ValueError(f"GradientNoiseScale cannot estimate here: {cause}. {way_out}, or remove the callback.")
