"""One run: validation loss against the time and the bytes that training has taken."""

import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import network
from benchmarks.contenders import Contender
from benchmarks.convergence.recipe import Recipe
from benchmarks.lightning_loop import quiet_trainer
from benchmarks.pacer import Pacer
from benchmarks.settings import CODECS, Settings
from benchmarks.team import run_once
from benchmarks.workload import GPT
from examples.text_data import builtin_text
from lightning_dp import BucketedDDPStrategy, DiLoCoStrategy, OneBitAdam
from lightning_dp.compression import Codec, PowerSGD, TopK

_HELD_OUT = 0.1
_ADAM: dict[str, Any] = {"betas": (0.9, 0.95), "weight_decay": 0.1}
_TUNED: dict[str, Codec] = {
    "topk_tuned": TopK(density=0.25, structured=True, decay=0.6),
    "powersgd_tuned": PowerSGD(rank=20, values="int8"),
}


@dataclass
class Curve:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    bytes_sent: list[int] = field(default_factory=list)


def train(method: str, seed: int, recipe: Recipe, settings: Settings) -> Curve:
    def on_rank(settings: Settings, rank: int, pacer: Pacer) -> None:
        module = (_MuonLearner if method.endswith("_muon") else _Learner)(method, seed, recipe, settings)
        trainer = quiet_trainer(
            settings,
            _strategy(method.removesuffix("_muon"), recipe, settings),
            val_check_interval=1 / recipe.validations,
            num_sanity_val_steps=0,
        )
        training, validation = _loaders(seed, rank, recipe, settings)
        trainer.fit(module, training, validation)
        pacer.report(module.curve)

    return run_once(Contender(method, method, on_rank), settings)[0]


def _strategy(method: str, recipe: Recipe, settings: Settings) -> Strategy:
    diloco = partial(
        DiLoCoStrategy,
        transport=settings.transport,
        sync_every=recipe.sync_every,
        outer_lr=recipe.outer_lr,
        outer_momentum=recipe.outer_momentum,
    )
    if method == "streaming":
        return diloco(fragments=4, overlap_steps=1)
    if method.startswith("diloco"):
        return diloco(compression=method.partition("_")[2] or None)
    # A small model gets small buckets, or nothing would overlap.
    codec = method if method in CODECS else _TUNED.get(method)
    return BucketedDDPStrategy(transport=settings.transport, bucket_cap_mb=1, compression=codec)


def _loaders(seed: int, rank: int, recipe: Recipe, settings: Settings) -> list[DataLoader[Tensor]]:
    text = torch.frombuffer(bytearray(builtin_text().encode()), dtype=torch.uint8).long()
    cut, length = int((1 - _HELD_OUT) * len(text)), settings.sequence_length
    windows = text[:cut].unfold(0, length + 1, 1)
    shape = (settings.ranks, recipe.steps, settings.batch_size)
    starts = torch.randint(len(windows), shape, generator=torch.Generator().manual_seed(seed))
    held_out = text[cut:].unfold(0, length + 1, length)[rank :: settings.ranks]
    return [DataLoader(cast(Any, b), batch_size=None) for b in (windows[starts[rank]], held_out.split(32))]


class _Learner(LightningModule):
    def __init__(self, method: str, seed: int, recipe: Recipe, settings: Settings) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.model = GPT(settings)
        for table in (self.model.tokens, self.model.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.method, self.recipe = method, recipe
        self.curve = Curve()
        self._seconds, self._bytes = 0.0, 0

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(batch)

    def validation_step(self, batch: Tensor) -> None:
        self.log("loss", self.model(batch), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        steps, lr = self.recipe.steps, self.recipe.lr
        if self.method == "onebit":
            optimizer: Any = OneBitAdam(self.parameters(), lr, warmup_steps=max(1, steps // 5), **_ADAM)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), lr, fused=True, **_ADAM)
        return self._scheduled(optimizer)

    def _scheduled(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        steps = self.recipe.steps

        def factor(step: int) -> float:
            return min(1, (step + 1) / (0.05 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    # The meters run only while training.

    def on_train_start(self) -> None:
        self._mark()

    def on_validation_model_eval(self) -> None:
        self.trainer.strategy.barrier()  # so that all that was sent has left
        self._seconds += time.perf_counter() - self._clock
        self._bytes += network.bytes_sent() - self._counter
        super().on_validation_model_eval()

    def on_validation_model_train(self) -> None:
        super().on_validation_model_train()
        self.curve.losses.append(self.trainer.callback_metrics["loss"].item())
        self.curve.seconds.append(self._seconds)
        self.curve.bytes_sent.append(self._bytes)
        self._mark()

    def _mark(self) -> None:
        self._counter, self._clock = network.bytes_sent(), time.perf_counter()


class _MuonLearner(_Learner):
    """Muon steps the blocks' matrices and AdamW the rest. Two optimizers need manual optimization."""

    def __init__(self, method: str, seed: int, recipe: Recipe, settings: Settings) -> None:
        super().__init__(method, seed, recipe, settings)
        self.automatic_optimization = False

    def training_step(self, batch: Tensor) -> Tensor:
        self.manual_backward(loss := self.model(batch))
        for optimizer in cast(list[Any], self.optimizers()):
            optimizer.step()
            optimizer.zero_grad()
        for schedule in cast(list[Any], self.lr_schedulers()):
            schedule.step()
        return loss

    def configure_optimizers(self) -> Any:
        matrices = [param for param in self.model.blocks.parameters() if param.ndim == 2]
        rest = [param for param in self.parameters() if all(param is not matrix for matrix in matrices)]
        muon = torch.optim.Muon(matrices, self.recipe.muon_lr, adjust_lr_fn="match_rms_adamw")
        adamw = torch.optim.AdamW(rest, self.recipe.lr, fused=True, **_ADAM)
        return [self._scheduled(muon), self._scheduled(adamw)]
