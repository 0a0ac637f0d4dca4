"""Checkpoints that releases wrote. `tests/data` has one epoch of `Released` on two ranks for each of `RUNS`.

To add a release's, copy this file into a checkout of it, and call `write` there.
"""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_dp import DiLoCoStrategy
from lightning_dp.checkpoint.opening import open_checkpoint
from lightning_dp.comm.messages import leaves
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer, weights_of

DATA = Path(__file__).parents[1] / "data"
VERSIONS = (1, 2)
SHARDED = {"state_dict_type": "sharded"}
RUNS = {
    "full": lambda: make_strategy(3),
    "sharded": lambda: make_strategy(3, **SHARDED),
    "masters_full": lambda: make_strategy(1),
    "masters_sharded": lambda: make_strategy(3, **SHARDED),
    "residual_full": lambda: make_strategy(0, compression="topk"),
    "residual_sharded": lambda: make_strategy(1, compression="topk", **SHARDED),
    "diloco_full": lambda: DiLoCoStrategy(3, fragments=2, overlap_steps=1, compression="int4"),
    "diloco_sharded": lambda: DiLoCoStrategy(2, **SHARDED),
    "elastic_full": lambda: DiLoCoStrategy(2, min_replicas=2),
}


class Released(Case):
    """Dropout shows whether each rank has its own random state back."""

    batches = 2

    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def features(self, *args):
        return nn.functional.dropout(super().features(*args), 0.3)


def train(name, checkpoint=None, **settings):
    precision = "bf16-true" if "masters" in name else "32-true"
    make_trainer(RUNS[name](), max_epochs=2, precision=precision, **settings).fit(
        model := Released(2), ckpt_path=checkpoint
    )
    return weights_of(model)


def write(version, name):
    """The first of two epochs, since DiLoCo ends a run in a way of its own."""

    def save(trainer, _):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(DATA / f"format_{version}_{name}.ckpt")

    run_ranks(2, train, name, callbacks=[LambdaCallback(on_train_epoch_end=save)])


@pytest.mark.parametrize("name", [name for name in RUNS if "elastic" not in name])
def test_a_resume_equals_a_run_that_never_stopped(name):
    expected = run_ranks(2, train, name)
    tolerance = 1e-2 if "masters" in name else 1e-5  # processors differ in how they round bf16
    for version in VERSIONS:
        resumed = run_ranks(2, train, name, DATA / f"format_{version}_{name}.ckpt")
        torch.testing.assert_close(resumed, expected, rtol=0, atol=tolerance)


@pytest.mark.quick
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("name", "key"), [("masters_full", "masters"), ("masters_sharded", "masters"), ("elastic_full", "diloco")]
)
def test_what_a_resume_cannot_show_is_loaded_whole(tmp_path, name, key, version):
    old, new = DATA / f"format_{version}_{name}.ckpt", tmp_path / "new.ckpt"

    def save_at_once(trainer, _, __, batch_idx):
        if batch_idx == 0:
            trainer.save_checkpoint(new)

    def tensors(path):
        found = open_checkpoint(str(path), True)
        parts = (found["state_dict"], found["optimizer_states"], found["lightning_dp"][key])
        assert any(isinstance(leaf, torch.Tensor) and leaf.any() for _, leaf in leaves(parts[2]))
        return {at: leaf.clone() for at, leaf in leaves(parts) if isinstance(leaf, torch.Tensor)}

    run_ranks(2, train, name, old, callbacks=[LambdaCallback(on_train_batch_start=save_at_once)])
    torch.testing.assert_close(tensors(new), tensors(old), rtol=0, atol=0)
