"""Every contender takes the same eight micro-batches in a step."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from benchmarks import report
from benchmarks.contenders import Contender
from benchmarks.lightning_loop import PlainModule, quiet_trainer
from benchmarks.measure import take_turns
from benchmarks.pacer import Pacer
from benchmarks.settings import Settings
from benchmarks.team import run_once
from benchmarks.workload import ADAMW, GPT, build_batches, build_model
from lightning_dp import PipelineStrategy, ZeROStrategy

MICRO_BATCHES = 8
STEP_TARGET, STATE_TARGET = 1.05, 0.6
_PEER = "by hand"


class _FirstHalf(nn.Module):
    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions
        self.blocks = model.blocks[: len(model.blocks) // 2]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.blocks(self.tokens(inputs) + self.positions(torch.arange(inputs.shape[1])))


def _by_hand(settings: Settings, rank: int, pacer: Pacer) -> None:
    model: Any = build_model(settings)
    second_half = nn.Sequential(*model.blocks[len(model.blocks) // 2 :], model.norm, model.head)
    part = second_half if rank else _FirstHalf(model)
    schedule = Schedule1F1B(
        PipelineStage(part, rank, 2, torch.device("cpu")),
        MICRO_BATCHES,
        loss_fn=lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    )
    optimizer = torch.optim.AdamW(part.parameters(), **ADAMW)
    batches = build_batches(settings, 0, pacer.total_steps * MICRO_BATCHES)
    for start in range(0, len(batches), MICRO_BATCHES):
        batch, losses = torch.cat(batches[start : start + MICRO_BATCHES]), [torch.zeros(())]
        if rank:
            schedule.step(target=batch[:, 1:], losses=losses, return_outputs=False)
        else:
            schedule.step(batch[:, :-1])
        optimizer.step()
        optimizer.zero_grad()
        pacer.end_step(losses[-1])


def _fit(strategy: Strategy, settings: Settings, steps: int, on_step: Any) -> None:
    def on_batch_end(trainer: Trainer, module: LightningModule, outputs: Any, _: Any, index: int) -> None:
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            on_step(module, outputs["loss"])

    batches: Any = build_batches(settings, 0, steps * MICRO_BATCHES)
    readers = settings.ranks if isinstance(strategy, ZeROStrategy) else 1
    own = batches[torch.distributed.get_rank() % readers :: readers]
    callbacks = [LambdaCallback(on_train_batch_end=on_batch_end)]
    trainer = quiet_trainer(
        settings, strategy, callbacks=callbacks, accumulate_grad_batches=MICRO_BATCHES // readers
    )
    trainer.fit(PlainModule(settings), torch.utils.data.DataLoader(own, batch_size=None))


def _timed(make: Any, settings: Settings, _: int, pacer: Pacer) -> None:
    _fit(make(), settings, pacer.total_steps, lambda _, loss: pacer.end_step(loss))


def _bytes_of(tensors: Iterable[Any]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if type(tensor) in (Tensor, nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _state(make: Any, settings: Settings, _: int, pacer: Pacer) -> None:
    """Report the bytes of weights, gradients and optimizer state, just after a step."""
    found = []

    def count(module: LightningModule, _: Tensor) -> None:
        params, states = list(module.parameters()), module.trainer.optimizers[0].state.values()
        gradients = (param.grad for param in params)
        found.append(
            _bytes_of([*params, *gradients, *(value for state in states for value in state.values())])
        )

    _fit(make(), settings, 2, count)
    pacer.report(found[-1])


def table(settings: Settings) -> str:
    strategies: dict[str, Any] = {"ldp_pipeline": partial(PipelineStrategy, transport=settings.transport)}
    if settings.slow_link:
        strategies["ldp_zero3"] = partial(ZeROStrategy, 3, transport=settings.transport)
    contenders = [Contender(_PEER, "", _by_hand)]
    contenders += [Contender(name, "", partial(_timed, make)) for name, make in strategies.items()]
    results, rows = take_turns(contenders, settings), []
    for name, result in results.items():
        ratios = result.step_ratios(results[_PEER])
        spread = f"{median(ratios):.3f} ({min(ratios):.2f}-{max(ratios):.2f})"
        rows.append(
            [name, f"{1000 * median(result.step_seconds):.0f}", spread, f"{result.model_sizes_sent:.3f}"]
        )
    step = median(results["ldp_pipeline"].step_ratios(results[_PEER]))
    staged = max(run_once(Contender("state", "", partial(_state, strategies["ldp_pipeline"])), settings))
    (alone,) = run_once(
        Contender("alone", "", partial(_state, SingleDeviceStrategy)), replace(settings, ranks=1)
    )
    verdicts = [
        f"{what}: {value:.3f}, target {target}: {'met' if value <= target else '**missed**'}"
        for what, value, target in (
            ("Step ÷ by hand", step, STEP_TARGET),
            ("Model state ÷ one process's", staged / alone, STATE_TARGET),
        )
    ]
    columns = ["Contender", "Step, ms", "÷ by hand (range)", "Model sizes sent"]
    return "\n".join([report.table(columns, rows), "", *verdicts])
