"""Checkpoints that releases wrote. `tests/data` has one epoch of `Released` under ZeRO-3 on two ranks."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.ranks import run_ranks
from tests.support.training import Case, assert_same, fit

DATA = Path(__file__).with_name("data")


class Released(Case):
    """Dropout shows whether each rank has its own random state back."""

    batches = 2

    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def features(self, *args):
        return nn.functional.dropout(super().features(*args), 0.3)


@pytest.mark.parametrize("name", ["format_1_full", "format_1_sharded"])
def test_a_resume_equals_a_run_that_never_stopped(name):
    def train(checkpoint):
        return run_ranks(2, fit, Released, 2, 3, trainer={"max_epochs": 2}, ckpt_path=checkpoint)

    assert_same(train(DATA / f"{name}.ckpt"), train(None)[0])
