"""One rank of a contender that trains through `Trainer.fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from benchmarks import gpus
from benchmarks.pacer import WARM_UP_STEPS, Pacer
from benchmarks.settings import Settings
from benchmarks.workload import ADAMW, build_batches, build_model
from lightning_dp import OneBitAdam


class PlainModule(LightningModule):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.model = build_model(settings)
        for part in {None: [], "model": [self.model], "blocks": self.model.blocks}[settings.compile]:
            part.compile(backend=settings.compile_backend)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **ADAMW)


class BarrierModule(PlainModule):
    """Waits for the slower rank once a step, which no synchronous method avoids."""

    def on_after_backward(self) -> None:
        torch.distributed.barrier()


class ZeroRedundancyModule(PlainModule):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, **ADAMW)


class OneBitModule(PlainModule):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Its own warm-up ends within the benchmark's.
        return OneBitAdam(self.parameters(), lr=ADAMW["lr"], warmup_steps=WARM_UP_STEPS - 2)


class FullyShardModule(PlainModule):
    offload_policy = OffloadPolicy()

    def configure_model(self) -> None:
        mesh = cast(Any, self.device_mesh)["data_parallel"]
        for unit in (*self.model.blocks, self.model):
            fully_shard(unit, mesh=mesh, offload_policy=self.offload_policy)


class OffloadedFullyShardModule(FullyShardModule):
    offload_policy = CPUOffloadPolicy()

    def configure_model(self) -> None:
        super().configure_model()
        # `ModelParallelStrategy` would move the shards to the GPU, which `fully_shard` then refuses.
        strategy: Any = self.trainer.strategy
        strategy.model_to_device = lambda: None
        self._device = strategy.root_device


class Float8FullyShardModule(FullyShardModule):
    def configure_model(self) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # it initialises CUDA

        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, pad_inner_dim=True)
        convert_to_float8_training(self.model.blocks, config=config)
        super().configure_model()


class _Pacing(Callback):
    def __init__(self, pacer: Pacer, drain: Callable[[], None] | None) -> None:
        self._pacer = pacer
        self._drain = drain

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        self._pacer.end_step(outputs["loss"], self._drain)


def quiet_trainer(settings: Settings, strategy: Strategy, **arguments: Any) -> Trainer:
    devices = settings.ranks if isinstance(strategy, ParallelStrategy) else 1
    if isinstance(strategy, ParallelStrategy) and gpus.are_shared(settings):
        strategy.parallel_devices, devices = [gpus.device_of(rank) for rank in range(settings.ranks)], 1
    return Trainer(
        accelerator=settings.device,
        devices=devices,
        strategy=strategy,
        precision=cast(Any, settings.precision),
        plugins=[LightningEnvironment()],  # Not SLURM's or torchrun's, should we run under one.
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **arguments,
    )


@dataclass(frozen=True)
class LightningLoop:
    strategy: Callable[[Settings], Strategy]
    module: type[PlainModule] = PlainModule
    # For strategies that gather weights past the end of a step. Not for those that keep weights
    # sharded, where a read would add a gather of its own to the bytes sent.
    drain_by_reading_weights: bool = False

    def __call__(self, settings: Settings, rank: int, pacer: Pacer) -> None:
        module = self.module(settings)
        strategy = self.strategy(settings)

        @torch.no_grad()
        def read_weights() -> None:
            for parameter in module.parameters():
                parameter.sum().item()

        pacing = _Pacing(pacer, read_weights if self.drain_by_reading_weights else None)
        trainer = quiet_trainer(settings, strategy, callbacks=[pacing])
        batches = build_batches(settings, rank, pacer.total_steps)
        trainer.fit(module, torch.utils.data.DataLoader(cast(Any, batches), batch_size=None))
