"""Train a 403M-parameter model from swap files, and report the ranks' peak resident memory.

python -m benchmarks.nvme [--offload-dir DIR]
"""

import argparse
import os
import time
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from benchmarks import machine
from benchmarks.memory import PeakMemory, peak_resident_bytes
from benchmarks.settings import Settings
from benchmarks.workload import ADAMW, build_batches, build_model
from lightning_dp import ZeROStrategy

BYTES_A_PARAMETER = 16  # fp32 weight, gradient and two moments
TARGET = 1 / 3


class BuiltSharded(LightningModule):
    def __init__(self, settings: Settings, steps: int) -> None:
        super().__init__()
        self.settings, self.steps = settings, steps
        self.losses: list[float] = []
        self.step_ends: list[float] = []

    def configure_model(self) -> None:
        self.model = build_model(self.settings)

    def train_dataloader(self) -> torch.utils.data.DataLoader[Tensor]:
        batches = build_batches(self.settings, self.global_rank, self.steps)
        return torch.utils.data.DataLoader(cast(Any, batches), batch_size=None)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(batch)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"].item())
        self.step_ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **ADAMW | {"lr": 1e-5})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--offload-dir", default="runs/swap", help="needs 10 GB (default: %(default)s)")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 1001), metavar="N")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)

    memory = PeakMemory()
    module = BuiltSharded(Settings(width=options.width, blocks=options.blocks), options.steps)
    strategy = ZeROStrategy(
        3,
        offload_optimizer="nvme",
        offload_parameters="nvme",
        offload_dir=options.offload_dir,
        unshard_after_run=False,  # as for a model that does not fit, which this one stands for
    )
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    trainer.fit(module)
    total, above_imports = strategy.reduce(torch.tensor([peak_resident_bytes(), memory.read()]), None, "sum")
    if trainer.is_global_zero:
        count = sum(param.numel() for param in module.parameters())
        state = BYTES_A_PARAMETER * count
        seconds = (module.step_ends[-1] - module.step_ends[0]) / (options.steps - 1)
        print(", ".join(f"{key} {value}" for key, value in machine.describe().items()))
        print(
            f"{count / 1e6:.0f}M parameters, {state / 1e9:.2f} GB of training state, {seconds:.1f} s a step"
        )
        print("Losses on rank 0:", ", ".join(f"{loss:.3f}" for loss in module.losses))
        print(f"Peak resident memory above imports, both ranks: {above_imports / 1e9:.2f} GB")
        print(f"With imports: {total / 1e9:.2f} GB, {total / state:.3f} of the state")
        print(f"Target, under {TARGET:.3f}:", "met" if total / state < TARGET else "missed")


if __name__ == "__main__":
    main()
