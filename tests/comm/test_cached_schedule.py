"""Ranks that have promised a run of gathers and reductions, and then do something else."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Case, assert_matches_one_process, fit

SHARDED = (3, "fsdp2")


class Surprises(Case):
    """After three steps that are all alike, something new happens: on one rank, and later on all."""

    TURNS = ("skip", "repeat", "reverse", "detach", "side", "freeze", "no loss")
    batches = 8 * len(TURNS)

    def build(self):
        self.side = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def turn(self, batch, rank):
        return self.TURNS[batch // 8] if batch % 8 == 7 or (batch % 8, rank) == (3, 1) else None

    def features(self, x, batch=0, rank=0):
        turn = self.turn(batch, rank)
        order = {"skip": (0, 2), "repeat": (0, 1, 0, 2), "reverse": (2, 1, 0)}.get(turn, (0, 1, 2))
        aside = self.side[1](self.side[0](x))
        x = x + (aside if turn == "side" else aside.detach())  # only backward differs
        for position in order:
            x = x + self.blocks[position](x.detach() if turn == "detach" else x)
        return x

    def on_train_batch_start(self, batch, index):
        self.blocks[1].requires_grad_(self.turn(batch, 0) != "freeze")

    def loss(self, batch, rank):
        return None if self.turn(batch, rank) == "no loss" else super().loss(batch, rank)

    def val_dataloader(self):
        return DataLoader(range(8 - self.global_rank), batch_size=None)

    def validation_step(self, batch):
        output = self(self.data(batch, 0)[0], batch, self.global_rank)
        if batch in (2, 4):
            self.seen.append(output)


@pytest.mark.parametrize("stage", SHARDED)
def test_a_wrong_forecast_changes_no_result(stage):
    assert_matches_one_process(Surprises, stage)


class OwnCollective(Case):
    def features(self, x, batch=0, rank=0):
        x = self.blocks[2 if (batch, rank) == (4, 1) else 1](self.blocks[0](x))
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))
        return x


def test_no_promise_leads_up_to_a_collective_of_the_users():
    assert_matches_one_process(OwnCollective, 3, strategy={"overlap": False})


class Counting(Case):
    def on_train_batch_end(self, *_):
        self.seen.append(self.trainer.strategy._control.negotiations)


@pytest.mark.parametrize("stage", SHARDED)
def test_a_steady_step_has_few_meetings(stage):
    seen = run_ranks(2, fit, Counting, 2, stage)[0]["seen"]
    assert seen[4] - seen[3] <= 8 < seen[1] - seen[0]
