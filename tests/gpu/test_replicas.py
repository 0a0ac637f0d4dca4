"""DiLoCo and asynchronous training, whose replicas exchange through host memory."""

import pytest
import torch

from tests.gpu.support import TOLERANCE
from tests.gpu.test_checkpoints import saving
from tests.support import diloco, hardware
from tests.support.diloco import STREAMING, Local, Noisy
from tests.support.ranks import run_ranks
from tests.support.stragglers import Tally, assert_one_model, fit_async, uses
from tests.support.training import Case, assert_same, one_process

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [
        (3, {}),
        (2, STREAMING),
        (4, {"replica_size": 2, "stage": 3, **STREAMING}),
        (2, {"stage": 2, "offload_optimizer": "cpu"}),
    ],
    ids=["three replicas", "overlapped", "replicas of two ranks", "offloaded"],
)
def test_diloco_follows_its_rule(ranks, strategy):
    diloco.assert_matches_rendering(Local, strategy, ranks, tolerance=TOLERANCE)


def test_elastic_diloco_gives_plain_dilocos_weights():
    def train_both():
        return [
            diloco.fit(Local, {"compression": "int8", **more})["weights"]
            for more in ({}, {"min_replicas": 2, "grace_period": 100})
        ]

    for plain, elastic in run_ranks(2, train_both):
        diloco.assert_close(elastic, plain, TOLERANCE)


def test_diloco_resumes_in_mid_round(tmp_path):
    def straight_and_resumed():
        diloco.fit(Noisy, STREAMING, **saving(tmp_path, "first"))
        resumed = diloco.fit(Noisy, STREAMING, tmp_path / "first.ckpt", max_epochs=2)
        return diloco.fit(Noisy, STREAMING, max_epochs=2)["weights"], resumed["weights"]

    for straight, resumed in run_ranks(2, straight_and_resumed):
        diloco.assert_close(resumed, straight, TOLERANCE)


def test_async_without_staleness_is_one_process():
    size = hardware.ranks(2)

    def train():
        result = fit_async(Case(size), {"max_staleness": 0}, use_distributed_sampler=False)
        return {"weights": result["weights"], "seen": []}

    assert_same(run_ranks(size, train), one_process(Case, size), TOLERANCE)


def test_async_with_a_straggler_keeps_one_model_and_uses_each_sample_once():
    results = run_ranks(3, lambda: fit_async(Tally(samples=48), {"max_staleness": 2}))
    assert_one_model(results)
    assert uses(results[0], 3) == torch.ones(48).tolist()
