"""One run of one epoch, in which the last rank sleeps longer in every `training_step`."""

import math
import time
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.contenders import Contender
from benchmarks.lightning_loop import quiet_trainer
from benchmarks.pacer import Pacer
from benchmarks.settings import Settings
from benchmarks.straggler.recipe import Recipe
from benchmarks.team import run_once
from benchmarks.workload import GPT
from examples.text_data import builtin_text
from lightning_dp import AsyncDPStrategy

_HELD_OUT = 0.1
_STRATEGIES: dict[str, Any] = {
    "ddp": DDPStrategy,
    "async": AsyncDPStrategy,
    "backup": lambda: AsyncDPStrategy(backup_workers=1),
}


@dataclass
class Outcome:
    samples_a_second: float
    """Of those that entered the model. A dropped gradient's do not count."""
    loss: float
    steps: int
    batches: int
    """That this rank computed."""
    staleness: list[float]
    """The mean in each step."""


def train(method: str, seed: int, recipe: Recipe, settings: Settings) -> list[Outcome]:
    def on_rank(settings: Settings, rank: int, pacer: Pacer) -> None:
        module, (windows, held_out) = _Learner(seed, recipe, settings), _texts(seed, recipe, settings)
        sampler: DistributedSampler[Tensor] = DistributedSampler(windows, seed=seed)
        trainer = quiet_trainer(settings, _STRATEGIES[method]())
        trainer.fit(module, DataLoader(windows, settings.batch_size, sampler=sampler))
        with torch.no_grad():
            loss = module.model(held_out).item() if rank == 0 else math.nan
        speed = len(windows) / module.seconds
        pacer.report(Outcome(speed, loss, trainer.global_step, module.batches, module.staleness))

    return run_once(Contender(method, method, on_rank), settings)


def _texts(seed: int, recipe: Recipe, settings: Settings) -> tuple[Any, Tensor]:
    text = torch.frombuffer(bytearray(builtin_text().encode()), dtype=torch.uint8).long()
    cut, length = int((1 - _HELD_OUT) * len(text)), settings.sequence_length
    windows = text[:cut].unfold(0, length + 1, 1)
    count = settings.ranks * recipe.steps * settings.batch_size
    starts = torch.randint(len(windows), (count,), generator=torch.Generator().manual_seed(seed))
    return windows[starts], text[cut:].unfold(0, length + 1, length)


class _Learner(LightningModule):
    def __init__(self, seed: int, recipe: Recipe, settings: Settings) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.model = GPT(settings)
        for table in (self.model.tokens, self.model.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.recipe, self.seconds, self.batches = recipe, 0.0, 0
        self.staleness: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        is_slow = self.global_rank == self.trainer.world_size - 1
        time.sleep(self.recipe.sleep_ms / 1000 * (self.recipe.slowdown if is_slow else 1))
        self.batches += 1
        return self.model(batch)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.staleness.append(float(self.trainer.callback_metrics.get("async/staleness", 0)))

    def configure_optimizers(self) -> Any:
        steps = cast(int, self.trainer.estimated_stepping_batches)
        optimizer = torch.optim.AdamW(
            self.parameters(), self.recipe.lr, (0.9, 0.95), weight_decay=0.1, fused=True
        )

        def factor(step: int) -> float:
            return min(1, (step + 1) / (0.05 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        self.trainer.strategy.barrier()
        self._start = time.perf_counter()

    def on_train_end(self) -> None:
        self.trainer.strategy.barrier()
        self.seconds = time.perf_counter() - self._start
