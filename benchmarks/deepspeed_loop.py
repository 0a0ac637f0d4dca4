"""One rank of a contender that trains on DeepSpeed's engine."""

from dataclasses import dataclass

import torch

from benchmarks.pacer import Pacer
from benchmarks.settings import Settings
from benchmarks.workload import ADAMW, build_batches, build_model


@dataclass(frozen=True)
class DeepSpeedLoop:
    stage: int
    offload_optimizer: bool = False

    def __call__(self, settings: Settings, rank: int, pacer: Pacer) -> None:
        from benchmarks.deepspeed_engine import build_config, initialize  # The others run without DeepSpeed.

        model = build_model(settings)
        config = build_config(
            self.stage,
            batch_size=settings.batch_size,
            precision=settings.precision,
            offload_optimizer=self.offload_optimizer,
        )
        engine = initialize(model, torch.optim.AdamW(model.parameters(), **ADAMW), config)
        for batch in build_batches(settings, rank, pacer.total_steps):
            loss = engine(batch)
            engine.backward(loss)
            engine.step()
            pacer.end_step(loss)
