"""The script that each replica runs: the convergence benchmark's model, text and recipe."""

import hashlib
import logging
import os
import time
import warnings
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.convergence import recipe as convergence
from benchmarks.convergence.training import _Learner, _loaders
from benchmarks.soak.journal import note
from benchmarks.soak.recipe import MIN_REPLICAS, REPLICAS, Recipe
from lightning_dp import DiLoCoStrategy
from lightning_dp.diloco.elastic.coordinator import Coordinator
from lightning_dp.diloco.elastic.merge import Merge

MODEL = convergence.MODEL(ranks=REPLICAS)
TOKENS_A_BATCH = MODEL.batch_size * MODEL.sequence_length
_BRAKE_SECONDS = 0.1


def train(recipe: Recipe, journal: Path, brake: Any) -> None:
    note(journal, "start")
    warnings.filterwarnings("ignore", message=".*(many workers|no `val_dataloader`|`validation_step`)")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    _note_merges(journal)
    learning = replace(convergence.Recipe(), steps=recipe.steps)
    module = _Learner("diloco", recipe.seed, learning, MODEL)
    strategy = DiLoCoStrategy(
        learning.sync_every,
        outer_lr=learning.outer_lr,
        outer_momentum=learning.outer_momentum,
        min_replicas=MIN_REPLICAS,
        heartbeat_timeout=recipe.heartbeat_timeout,
    )
    trainer = Trainer(
        accelerator="cpu",
        strategy=strategy,
        max_epochs=1,
        callbacks=[_Counter(journal, brake)],
        default_root_dir=journal.parent,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    trainer.fit(module, _loaders(recipe.seed, int(os.environ["RANK"]), learning, MODEL)[0])

    weights = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in module.state_dict().values()))
    held_out = list(_loaders(recipe.seed, 0, learning, replace(MODEL, ranks=1))[1])
    with torch.no_grad():
        loss = sum(module.model(batch).item() * len(batch) for batch in held_out) / sum(map(len, held_out))
    note(journal, "result", loss=loss, weights=weights.hexdigest())


class _Counter(Callback):
    def __init__(self, journal: Path, brake: Any) -> None:
        self._journal, self._brake = journal, brake

    def on_after_backward(self, trainer: Trainer, _: Any) -> None:
        note(self._journal, "batch", step=trainer.global_step + 1)
        if self._brake.value:
            time.sleep(_BRAKE_SECONDS)


def _note_merges(journal: Path) -> None:
    """Only the merge knows whose work counted. These wrappers read, and change nothing."""
    merge_weights, commit = Merge._merge_weights, Coordinator._commit

    def count(merge: Any, reports: Any) -> None:
        merge.batches = sum(work for report in reports.values() for work, _ in report["offers"])
        merge_weights(merge, reports)

    def record(coordinator: Coordinator, merge: Any, *args: Any) -> None:
        checksum = 0
        for tensor in merge.member.state.weights.values():
            checksum = zlib.crc32(tensor.numpy(), checksum)
        note(
            journal,
            "merge",
            number=merge.plan.number,
            batches=getattr(merge, "batches", 0),
            checksum=checksum,
        )
        commit(coordinator, merge, *args)

    Merge._merge_weights, Coordinator._commit = count, record  # type: ignore[method-assign, assignment]
