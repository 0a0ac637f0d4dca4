"""A model under FSDP2Strategy before, between and after runs, and its checkpoints."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.fsdp2.test_fsdp2 import PLAN, Clipped, make_fsdp2, weights_of
from tests.fsdp2.test_fsdp2_features import Wide
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, Case, make_trainer, one_process

INPUT = torch.ones(1, WIDTH)


class Evaluated(Case):
    def validation_step(self, batch):
        self.seen.append(self(INPUT))

    test_step = validation_step

    def predict_step(self, batch):
        x = INPUT
        for _ in range(batch + 1):  # as in generation, where lengths differ
            x = self.features(x)
        return x

    def val_dataloader(self):
        return DataLoader(range(1), batch_size=None)

    test_dataloader = val_dataloader

    def on_fit_end(self):
        self.seen.append(self(INPUT).detach())


def test_runs_in_any_order_and_under_a_second_trainer():
    def run(strategy):
        model = Evaluated(2)
        make_trainer(strategy()).validate(model, verbose=False)
        trainer = make_trainer(strategy(), val_check_interval=2)
        trainer.fit(model)
        trainer.test(model, verbose=False)
        make_trainer(strategy()).fit(model)
        with torch.inference_mode():
            return [*model.seen, model(INPUT).clone(), model.blocks[1](INPUT).clone()]

    def sharded():
        dist.get_backend = lambda *_: "other"  # Lightning uses inference mode except on Gloo
        return run(make_fsdp2)

    (expected,) = run_ranks(None, run, lambda: "auto")
    for seen in run_ranks(2, sharded):
        torch.testing.assert_close(seen, expected, rtol=0, atol=1e-5)


def test_ranks_predict_different_lengths_and_numbers_of_batches():
    batches = [[0, 2, 1], [3]]

    def predict():
        loader = DataLoader(batches[dist.get_rank()], batch_size=None)
        return make_trainer(make_fsdp2()).predict(Evaluated(2), loader)

    expected = [[Evaluated().predict_step(batch) for batch in own] for own in batches]
    torch.testing.assert_close(run_ranks(2, predict), expected)


def test_a_sharded_model_cannot_change_its_layout():
    def run():
        model = Evaluated(2)
        for sharding in ("FULL_SHARD", "NO_SHARD"):
            make_trainer(make_fsdp2(sharding_strategy=sharding)).validate(model, verbose=False)

    with pytest.raises(RankError, match="load it into a new model"):
        run_ranks(2, run)


def test_the_main_process_gets_whole_weights_from_its_workers():
    def run():
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        model = Case(2)
        make_trainer(make_fsdp2(start_method="fork"), devices=2).fit(model)
        return model.state_dict()

    torch.testing.assert_close(run_ranks(None, run)[0], one_process(Case, 2)["weights"], rtol=0, atol=1e-5)


TENSOR_PARALLEL = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}


@pytest.mark.parametrize(
    ("case", "ranks", "strategy"),
    [
        (Clipped, 2, {"state_dict_type": "full"}),
        (Clipped, 4, {"state_dict_type": "full", **TENSOR_PARALLEL}),
        (Clipped, 4, {"state_dict_type": "sharded", **TENSOR_PARALLEL}),
        (
            Clipped,
            4,
            {"state_dict_type": "sharded", "sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)},
        ),
        (Wide, 2, {"state_dict_type": "full", "float8": True}),
    ],
    ids=["full", "tensor_parallel", "sharded_tensor_parallel", "sharded_hybrid", "float8"],
)
def test_a_checkpoint_saved_after_fit_resumes_exactly(case, ranks, strategy):
    def train(epochs, resume=None):
        model = case(ranks // strategy.get("tensor_parallel_size", 1))
        trainer = make_trainer(make_fsdp2(**strategy), max_epochs=epochs, limit_train_batches=2)
        trainer.fit(model, ckpt_path=resume)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return weights_of(model)

    def run():
        first = train(1)
        if strategy["state_dict_type"] == "full":
            torch.testing.assert_close(dict(torch.load("1.ckpt")["state_dict"]), first, rtol=0, atol=0)
        return train(2), train(2, "1.ckpt")

    uninterrupted, resumed = run_ranks(ranks, run)[0]
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
