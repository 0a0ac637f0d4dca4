"""A run leaves its process as it found it, and none of its waits is endless."""

import multiprocessing.process
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy, PeersLostError
from lightning_dp.checkpoint.format import CheckpointError
from tests.checkpoint.test_checkpoint_storage import before_writing
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer

STRATEGIES = {
    "ddp": lambda: make_strategy(0, async_save=True),
    "zero3": lambda: make_strategy(3, offload_optimizer="nvme", offload_dir=".", unshard_after_run=False),
    "fsdp2": lambda: make_strategy("fsdp2"),
    "diloco": lambda: DiLoCoStrategy(sync_every=3, overlap_steps=1),
    "elastic": lambda: DiLoCoStrategy(sync_every=2, min_replicas=2),
    "async": AsyncDPStrategy,
}


def state_of_the_process():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    ours = {name: value for name, value in os.environ.items() if "LIGHTNING_DP" in name or "GLOO" in name}
    return set(threading.enumerate()), handlers, ours, multiprocessing.process.BaseProcess.start


@pytest.mark.parametrize("name", STRATEGIES)
def test_no_thread_handler_or_variable_outlives_a_run(tmp_path, name):
    def check():
        before = state_of_the_process()
        for _ in range(2):
            saver = ModelCheckpoint(tmp_path)
            trainer = make_trainer(STRATEGIES[name](), callbacks=[saver], enable_checkpointing=True)
            trainer.fit(Case(2))
            trainer.save_checkpoint(tmp_path / "later.ckpt")
            end = time.monotonic() + 10  # the watchdog's thread stays until the last rank has left the run
            while state_of_the_process() != before and time.monotonic() < end:
                time.sleep(0.01)
            assert state_of_the_process() == before
            dist.barrier()

    run_ranks(2, check)


def test_lightnings_launcher_leaves_no_variable_of_ours():
    def check():
        before = set(threading.enumerate())
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        make_trainer(make_strategy(2), devices=1).fit(Case())
        assert not [name for name in os.environ if "LIGHTNING_DP" in name]
        assert {thread.name for thread in set(threading.enumerate()) - before} <= {"child-process-observer"}

    run_ranks(None, check)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_skips_the_second_run_is_named(tmp_path, absent):
    def check():
        make_trainer(make_strategy(0, timeout=3)).fit(Case(2))
        while dist.get_rank() == absent and not (tmp_path / "done").exists():
            time.sleep(0.05)
        if dist.get_rank() != absent:
            try:
                with pytest.raises(PeersLostError, match=f"Rank {absent} had left the run"):
                    make_trainer(make_strategy(0, timeout=3)).fit(Case(2))
            finally:
                (tmp_path / "done").touch()

    run_ranks(2, check)


def test_a_background_save_that_hangs_ends_the_run_at_the_timeout(tmp_path):
    def check():
        before_writing(lambda _: time.sleep(600))
        settings = {"callbacks": [ModelCheckpoint(tmp_path)], "enable_checkpointing": True}
        with pytest.raises(CheckpointError, match="has not ended within the timeout of 1 s"):
            make_trainer(make_strategy(2, async_save=True, timeout=1), **settings).fit(Case())
        assert all(thread.daemon for thread in threading.enumerate() if thread != threading.current_thread())

    run_ranks(1, check, deadline=30)
