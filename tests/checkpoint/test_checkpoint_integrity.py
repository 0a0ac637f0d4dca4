"""A checkpoint's parts belong together, also when several jobs write to one path."""

import multiprocessing
import os
import random
import shutil
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_dp import LAMB, OneBitAdam
from lightning_dp.checkpoint.format import SAVE_ID_LENGTH, CheckpointError, new_save_id
from lightning_dp.checkpoint.opening import open_checkpoint
from tests.checkpoint.test_checkpoint_storage import both_formats, step_of
from tests.checkpoint.test_checkpoints import FORMATS, Saved, assert_close, final_weights, train
from tests.checkpoint.test_released_formats import DATA
from tests.support.jobs import run_job
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer, weights_of


class OtherRun(Saved):
    def build(self):
        super().build()
        torch.nn.init.zeros_(self.head.weight)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs' checkpoints of the same step, in each format."""
    folder = tmp_path_factory.mktemp("runs")

    def save():
        for kind in FORMATS:
            for name, case in (("one", Saved), ("other", OtherRun)):
                train(case, "zero2", {"state_dict_type": kind}, save=folder / f"{name}-{kind}.ckpt")

    run_ranks(2, save)
    return folder


def assert_refused(path, message, **settings):
    model = Saved(2)
    with pytest.raises(CheckpointError, match=message):
        make_trainer(make_strategy(2, **settings), max_epochs=2).fit(model, ckpt_path=path)
    assert_close(weights_of(model), weights_of(Saved(2)), 0)


def copy(source, target):
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def test_ranks_that_open_different_checkpoints_are_refused(runs):
    class Custom(TorchCheckpointIO):
        pass

    def check():
        for names, settings in [
            (("one-full", "other-full"), {}),
            (("one-sharded", "other-sharded"), {}),
            (("one-full", "other-sharded"), {}),
            (("one-full", "other-full"), {"checkpoint_io": Custom()}),
        ]:
            message = f"different checkpoints: rank 0 has .*{names[0]}.* rank 1 has .*{names[1]}"
            assert_refused(runs / f"{names[dist.get_rank()]}.ckpt", message, **settings)

    run_ranks(2, check)


@both_formats
def test_each_host_may_have_a_copy_and_all_of_it_is_checked(runs, tmp_path, kind):
    def check():
        own = tmp_path / f"{dist.get_rank()}.ckpt"
        copy(runs / f"one-{kind}.ckpt", own)
        resumed = final_weights(Saved, "zero2", resume=own, max_epochs=2)
        assert_close(resumed, final_weights(Saved, "zero2", max_epochs=2), 0)
        file = own if kind == "full" else next(own.glob("__0_*"))
        whole = file.read_bytes()
        for name in ("blocks.0.0.weight", "blocks.0.0.bias"):
            values = Saved(2).state_dict()[name].numpy().tobytes()[:16]
            if dist.get_rank() == 1:
                file.write_bytes(whole.replace(values, bytes(16)))
            assert_refused(own, r"1\.ckpt' is damaged")

    run_ranks(2, check)


def test_a_shard_from_another_save_is_refused(runs, tmp_path):
    path = copy(runs / "one-sharded.ckpt", tmp_path / "mixed.ckpt")
    shutil.copy(*(runs / "other-sharded.ckpt").glob("__1_*"), *path.glob("__1_*"))
    run_ranks(2, assert_refused, path, "in '__1_.*from another save")


def test_any_damage_to_the_index_is_refused(runs, tmp_path):
    path = copy(runs / "one-sharded.ckpt", tmp_path / "damaged.ckpt")
    whole, generator = (path / ".metadata").read_bytes(), random.Random(0)
    positions = [*generator.sample(range(len(whole)), 30), *range(len(whole) - 42, len(whole), 3)]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in positions]
    for data in (*flipped, whole[:-1], whole[:-40], whole + b"\n", b""):
        (path / ".metadata").write_bytes(data)
        with pytest.raises(CheckpointError, match=r"damaged: .*(\.metadata|distcp)"):
            open_checkpoint(str(path), True)


def test_a_damaged_name_in_an_index_of_format_1_is_refused(tmp_path):
    path = copy(DATA / "format_1_sharded.ckpt", tmp_path / "damaged.ckpt")
    whole = (path / ".metadata").read_bytes()
    (path / ".metadata").write_bytes(whole.replace(b"head.weight.exp_avg_sq", b"head.weight.exp_avg_sp"))
    with pytest.raises(CheckpointError, match="exp_avg_sp"):
        open_checkpoint(str(path), True)


@both_formats
def test_another_optimizer_with_the_same_keys_is_refused_with_a_way_out(runs, kind):
    def with_optimizer(optimizer, on_load=lambda _: None):
        hooks = {"optimizer": lambda _, p: optimizer(p), "on_load_checkpoint": lambda _, c: on_load(c)}
        case = type("Changed", (Saved,), hooks)
        return train(case, "ddp", resume=runs / f"one-{kind}.ckpt", max_epochs=2)

    def check():
        for optimizer in (torch.optim.Adam, torch.optim.RAdam, torch.optim.Adamax, LAMB):
            with pytest.raises(CheckpointError, match=f"is AdamW, so it is not {optimizer.__name__}"):
                with_optimizer(optimizer)
        with_optimizer(type("Own", (torch.optim.AdamW,), {}))
        with_optimizer(OneBitAdam)
        with_optimizer(torch.optim.Adamax, lambda checkpoint: checkpoint["optimizer_states"].clear())
        with_optimizer(torch.optim.RAdam, lambda saved: saved["lightning_dp"].pop("optimizer_classes"))

    run_ranks(2, check)


@both_formats
def test_two_jobs_that_save_to_one_path_leave_one_whole_checkpoint(tmp_path, kind):
    barrier = multiprocessing.get_context("fork").Barrier(2, timeout=30)

    def job(case):
        trainer = train(case, "zero2", {"state_dict_type": kind})
        (tmp_path / "own").mkdir(exist_ok=True)
        trainer.save_checkpoint(tmp_path / "own" / case.__name__)
        for number in range(20):
            path = tmp_path / f"{number // 4}.ckpt"  # both a new path, and one that exists
            barrier.wait()
            trainer.save_checkpoint(path)
            barrier.wait()
            found, *own = (
                open_checkpoint(str(each), True)["state_dict"] for each in (path, *tmp_path.glob("own/*"))
            )
            assert any(all(torch.equal(found[key], one[key]) for key in one) for one in own)

    assert run_job(lambda: run_ranks(1, job, Saved), lambda: run_ranks(1, job, OtherRun)) == [0, 0]
    assert not list(tmp_path.glob(".p*"))


@both_formats
def test_a_save_spares_the_files_of_one_under_way_until_they_are_old(tmp_path, kind):
    def check():
        trainer, path = train(Saved, "zero2", {"state_dict_type": kind}), tmp_path / "last.ckpt"
        trainer.save_checkpoint(path)
        ours, of_another_host = new_save_id(), "0" * SAVE_ID_LENGTH
        files = [
            tmp_path / f".partial-{save_id}" if kind == "full" else path / f"__0_{save_id}.distcp"
            for save_id in (ours, of_another_host)
        ]
        for age, survivors in ((0, files), (7 * 3600, files[:1])):
            for file in files:
                file.touch()
                os.utime(file, (time.time() - age,) * 2)
            trainer.save_checkpoint(path)
            assert [file for file in files if file.exists()] == survivors and step_of(path) == 4

    run_ranks(1, check)


def test_no_rank_unpickles_a_file_in_which_another_finds_damage(runs, tmp_path):
    whole = (runs / "one-full.ckpt").read_bytes()
    (tmp_path / "damaged.ckpt").write_bytes(whole.replace(b"_rebuild_tensor_v2", b"_rebuild_tensor_v9"))
    run_ranks(2, assert_refused, tmp_path / "damaged.ckpt", "is damaged.*data.pkl")
