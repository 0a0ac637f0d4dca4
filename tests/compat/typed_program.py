"""`scripts/check` runs mypy on this, as a user of `pytorch_lightning` would on a program."""

import pytorch_lightning as pl

from lightning_dp.pl import LRScaling, ZeROStrategy

pl.Trainer(strategy=ZeROStrategy(stage=3, timeout=60), callbacks=[LRScaling(base_batch_size=8)])
ZeROStrategy(stage="three")  # type: ignore[arg-type]
