"""Groups of more than 8 ranks, in which a rank is connected only to its neighbours."""

import os
import resource
from datetime import timedelta
from functools import partial
from operator import add

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_dp.comm import topology
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.routes import deliver, fold, stream_to_rank_zero
from tests.checkpoint.test_checkpoints import Saved
from tests.comm.test_comm import CPU, check_collectives
from tests.support import diloco
from tests.support.jobs import run_job
from tests.support.launcher import free_port, wait_until
from tests.support.ranks import run_ranks
from tests.support.scenarios import FactoredOptimizer
from tests.support.training import (
    STRATEGIES,
    Case,
    assert_all_match_one_process,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)

RANKS = 64
MOST_FILES = 128  # a full mesh takes 63 sockets for each of a job's three groups


class Short(Case):
    batches = 2


def test_64_ranks_train_and_save_with_fewer_files_than_a_full_mesh_needs(tmp_path):
    port = free_port()

    def serve_the_store():  # as torchrun's agent does
        store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        wait_until(lambda: len(list(tmp_path.glob("*.result"))) == RANKS, 280)
        del store

    def train(rank):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        limit = MOST_FILES + psutil.Process().num_fds()  # besides those of pytest and of the earlier forks
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), GROUP_RANK="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        strategy = make_strategy(2, transport="auto", bucket_cap_mb=1, state_dict_type="sharded", timeout=200)
        trainer = make_trainer(strategy, devices=RANKS)
        trainer.fit(model := Short(RANKS))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        torch.save({"weights": weights_of(model), "seen": []}, tmp_path / f"{rank}.result")
        strategy.barrier()
        os._exit(0)

    ranks = [partial(train, rank) for rank in range(RANKS)]
    assert run_job(serve_the_store, *ranks, deadline=300) == [0] * (1 + RANKS)
    expected = one_process(Short, RANKS)
    assert_same([torch.load(path) for path in tmp_path.glob("*.result")], expected)
    saved = {"state_dict": Short().state_dict()}
    dcp.load(saved, checkpoint_id=tmp_path / "last.ckpt", no_dist=True)
    torch.testing.assert_close(saved["state_dict"], expected["weights"], rtol=0, atol=1e-5)


@pytest.fixture
def every_group_is_large(monkeypatch):
    monkeypatch.setattr(topology, "_LARGEST_FULLY_CONNECTED", 1)


def on_large_group(world_size, function):
    """Only a group that we open is connected on demand."""
    return run_ranks(world_size, lambda: function(topology.open_group("test", timedelta(seconds=60))))


def test_messages_reach_any_rank_by_way_of_neighbours():
    def check(group):
        control, sockets = ControlPlane(group), len(psutil.Process().net_connections())
        rank, everyone = control.rank, list(range(control.world_size))
        assert control.is_from_all(control.negotiate(Op.BARRIER))
        assert [r.detail for r in control.negotiate(Op.BARRIER, detail=rank // 10)] == [0, 1]
        assert control.share(rank, 7) == 7
        assert control.share_all(rank) == everyone
        assert fold(control, [rank], add) == (None if rank else everyone)
        assert list(stream_to_rank_zero(control, [rank])) == ([] if rank else everyone)
        received = deliver(control, {peer: torch.tensor([rank, peer]) for peer in everyone}, everyone, CPU)
        assert {peer: pair.tolist() for peer, pair in received.items()} == {p: [p, rank] for p in everyone}
        with pytest.raises(RanksDisagreeError, match=r"ranks \[5\] are at 'reduce'"):
            control.negotiate(Op.REDUCE if rank == 5 else Op.BARRIER)
        assert len(psutil.Process().net_connections()) == sockets

    on_large_group(11, check)


@pytest.mark.parametrize("world_size", [2, 7])
@pytest.mark.usefixtures("every_group_is_large")
def test_collectives(world_size):
    run_ranks(world_size, check_collectives, "p2p")


@pytest.mark.usefixtures("every_group_is_large")
def test_every_strategy_with_a_whole_tensor_optimizer():
    assert_all_match_one_process(FactoredOptimizer, STRATEGIES, 3)


@pytest.mark.parametrize("form", ["full", "sharded"])
@pytest.mark.usefixtures("every_group_is_large")
def test_a_checkpoint_resumes_at_another_size(form, tmp_path):
    saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path, "first")]}
    run_ranks(6, fit, Saved, 6, 3, {"state_dict_type": form}, saving)
    resumed = run_ranks(3, fit, Saved, 3, 2, None, {"max_epochs": 2}, tmp_path / "first.ckpt")
    assert_same(resumed, one_process(Saved, 1, trainer={"max_epochs": 2}))


@pytest.mark.usefixtures("every_group_is_large")
def test_diloco():
    diloco.assert_matches_rendering(diloco.Local, {"replica_size": 2, "stage": 2, **diloco.STREAMING}, 6)
