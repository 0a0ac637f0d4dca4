"""A script for `lightning-dp launch`. It trains until a replica has been restarted and has rejoined."""

import os
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_dp import DiLoCoStrategy


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)  # not seeded, so equal weights must have come from a peer
        self.marker = Path(f"{os.environ['RANK']}.pid")
        self.is_restarted, self.batches = self.marker.exists(), 0

    def training_step(self, batch):
        self.batches += 1
        if self.batches == 1:
            self.first_step = self.global_step
        if self.batches > 10 and self.trainer.callback_metrics.get("diloco/replicas") == 2:
            self.trainer.should_stop = self.is_restarted
            if not self.marker.exists():
                self.marker.with_suffix(".partial").write_text(str(os.getpid()))
                self.marker.with_suffix(".partial").rename(self.marker)
        time.sleep(0.05)
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


if __name__ == "__main__":
    strategy = DiLoCoStrategy(sync_every=5, outer_momentum=0, min_replicas=1, heartbeat_timeout=20)
    trainer = Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, enable_progress_bar=False, logger=False
    )
    trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.randn(80_000, 4), batch_size=4))
    torch.save((model.state_dict(), model.first_step), f"{trainer.global_rank}.pt")
