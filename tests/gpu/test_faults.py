"""A failure on one rank ends all of them, and its cause is named."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_dp import PeersLostError
from lightning_dp.comm import groups
from lightning_dp.comm.groups import device_timeout
from tests import simulated_gpu
from tests.fsdp2.test_fsdp2 import PLAN, Clipped
from tests.support.faults import die, fit_and_fail, get_stuck, raise_an_error
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("stage", [0, 3, "fsdp2"])
def test_an_error_in_backward(stage, tmp_path):
    outcomes = run_ranks(2, fit_and_fail, tmp_path, stage, [1], "backward", raise_an_error)
    assert "Rank 1 raised KeyError: 'the first cause'" in outcomes[0]


def test_a_rank_that_is_killed(tmp_path):
    outcomes = run_ranks(2, fit_and_fail, tmp_path, 2, [1], "forward", die, lost=[1])
    assert "Rank 1 ended without raising an error" in outcomes[0]


def test_a_rank_that_is_stuck_on_autograds_thread_is_shown_there(tmp_path, monkeypatch):
    if simulated_gpu.is_installed():  # where a launch blocks, and so has to time out
        monkeypatch.setattr(groups, "_WATCHDOG_MARGIN", timedelta(0))
    outcomes = run_ranks(2, fit_and_fail, tmp_path, 3, [1], "backward", get_stuck, lost=[1], timeout=8)
    assert "Rank 1 did not join" in outcomes[0] and "in get_stuck" in outcomes[0]


@pytest.mark.simulator
def test_a_hang_on_the_device_is_reported_before_nccls_watchdog_would_end_the_process():
    class Hanging(Case):
        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                torch.cuda.Event.query = lambda _: False
                time.sleep(60)  # as if in `loss.item()`

    def train():
        with pytest.raises(PeersLostError, match=r"GPU has not finished its work, at .*on_train_batch_end"):
            make_trainer(make_strategy(0, timeout=3)).fit(Hanging(2))

    run_ranks(2, train, deadline=30)


def test_every_group_of_a_mesh_has_the_strategys_timeout():
    def timeouts():
        strategy = make_strategy("fsdp2", tensor_parallel_size=2, tensor_parallel_plan=PLAN, timeout=77)
        make_trainer(strategy, max_steps=1).fit(model := Clipped(1))
        mesh = model.head.weight.device_mesh._get_root_mesh()
        backends = [group._get_backend(torch.device("cuda")) for group in mesh.get_all_groups()]
        assert {b.options._timeout for b in backends} == {
            device_timeout(strategy._timeout, dist.get_backend())
        }

    run_ranks(2, timeouts)
