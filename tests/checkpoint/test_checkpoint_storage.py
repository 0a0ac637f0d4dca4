"""Where checkpoints go, and what happens when saving or loading goes wrong."""

import os
import resource
import shutil
import signal
import threading
import time
from functools import partial

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.dirfs import DirFileSystem
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO
from torch import nn

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy
from lightning_dp.checkpoint import storage
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.opening import open_checkpoint
from lightning_dp.checkpoint.storage import Location
from tests.checkpoint.test_checkpoints import (
    FORMATS,
    Saved,
    assert_close,
    final_weights,
    strategy_named,
    train,
)
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, make_strategy, make_trainer, weights_of

both_formats = pytest.mark.parametrize("kind", FORMATS)
now_and_in_background = pytest.mark.parametrize("background", [False, True])


def step_of(path):
    return open_checkpoint(str(path), True)["global_step"]


def before_writing(action):
    """In this forked rank, call `action(location)` whenever a file is about to be written."""
    writing = Location.writing

    def wrapped(location):
        action(location)
        return writing(location)

    Location.writing = wrapped


class Scored(Saved):
    def on_train_epoch_end(self):
        self.log("score", [3.0, 1.0, 4.0, 2.0, 5.0][self.current_epoch])

    def test_step(self, batch):
        self.log("loss", self.loss(batch, self.global_rank), batch_size=1)

    test_dataloader = Saved.train_dataloader


@both_formats
@pytest.mark.parametrize(("background", "last"), [(False, True), (True, "link")])
def test_top_k_last_and_best(tmp_path, kind, background, last):
    def check():
        def run(**settings):
            save = ModelCheckpoint(tmp_path, "{epoch}", "score", save_top_k=2, save_last=last)
            return train(
                Scored, "zero1", {"state_dict_type": kind, "async_save": background}, save=save, **settings
            )

        trainer = run(max_epochs=4)
        assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
        assert (tmp_path / "last.ckpt").is_symlink() == (last == "link")
        if kind == "sharded":
            assert len(os.listdir(tmp_path / "last.ckpt")) == 3  # the index, and a file for each rank
        trainer.test(ckpt_path="best", verbose=False)
        assert_close(weights_of(trainer.lightning_module), final_weights(Scored, "zero1", max_epochs=2), 0)
        assert step_of(tmp_path / "last.ckpt") == 16
        resumed = run(resume="last", max_epochs=5)
        assert resumed.ckpt_path == str(tmp_path / "last.ckpt")
        assert_close(weights_of(resumed.lightning_module), final_weights(Scored, "zero1", max_epochs=5), 0)

    run_ranks(2, check)


@both_formats
def test_training_goes_on_during_a_background_save_which_nothing_outruns(tmp_path, kind):
    def check():
        released = threading.Event()
        before_writing(lambda _: released.wait(30))

        def on_batch_start(trainer, *_):
            if trainer.global_step == 7:
                trainer.strategy._checkpointer.store.wait()
                released.clear()
            if trainer.global_step == 11:  # three steps after the second save
                visible = sorted(name for name in os.listdir(tmp_path) if not name.startswith("."))
                assert visible == ["epoch=0.ckpt", "last.ckpt"] and step_of(tmp_path / "last.ckpt") == 4
                trainer.strategy.barrier()
                released.set()
                trainer.strategy._checkpointer.store.wait()
                assert not (tmp_path / "epoch=0.ckpt").exists() or not trainer.is_global_zero
                trainer.strategy.barrier()
                assert_close(
                    dict(open_checkpoint(str(tmp_path / "last.ckpt"), True)["state_dict"]), expected, 0
                )

        released.set()
        expected = final_weights(Saved, "zero2", max_epochs=2)
        save = ModelCheckpoint(tmp_path, "{epoch}", save_last="link")
        callbacks = [LambdaCallback(on_train_batch_start=on_batch_start)]
        settings = {"state_dict_type": kind, "async_save": True}
        train(Saved, "zero2", settings, save=save, callbacks=callbacks, max_epochs=3)

    run_ranks(2, check)
    assert sorted(os.listdir(tmp_path)) == ["epoch=2.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    ("new_strategy", "reader"),
    [
        (lambda: strategy_named("zero3", async_save=True), "script"),
        (lambda: strategy_named("fsdp2", async_save=True), "script"),
        (lambda: DiLoCoStrategy(sync_every=2, async_save=True), "script"),
        (lambda: DiLoCoStrategy(sync_every=2, async_save=True, min_replicas=1), "script"),
        (lambda: AsyncDPStrategy(max_staleness=0, async_save=True), "script"),
        (lambda: strategy_named("ddp", async_save=True), "hook"),
    ],
    ids=["zero3", "fsdp2", "diloco", "elastic", "async", "load"],
)
def test_no_rank_reads_the_last_link_before_rank_0_has_moved_it(tmp_path, monkeypatch, new_strategy, reader):
    link_to, last = Location.link_to, tmp_path / "last.ckpt"
    monkeypatch.setattr(Location, "link_to", lambda *args: (time.sleep(0.3), link_to(*args)))

    def step_that_is_read():
        loaded = []

        class Loading(Saved):
            def on_train_end(self):
                if reader == "hook":
                    loaded.append(self.trainer.strategy.load_checkpoint(last, True)["global_step"])

        save = ModelCheckpoint(tmp_path, "{epoch}", save_last="link")
        make_trainer(new_strategy(), callbacks=[save], enable_checkpointing=True, max_epochs=2).fit(
            Loading(2)
        )
        return loaded[0] if reader == "hook" else step_of(last)

    assert run_ranks(2, step_that_is_read) == [8, 8]


@both_formats
@now_and_in_background
def test_the_last_link_leads_to_a_checkpoint_after_every_removal(tmp_path, monkeypatch, kind, background):
    last, steps = tmp_path / "last.ckpt", []

    def remove_and_look(remove, path, **options):
        remove(path, **options)
        if os.path.dirname(path) == str(tmp_path) and not os.path.basename(path).startswith("."):
            steps.append(last.exists() and step_of(last))  # what a kill here would leave

    def check():
        for module, name in ((os, "remove"), (shutil, "rmtree")):
            monkeypatch.setattr(module, name, partial(remove_and_look, getattr(module, name)))
        settings = {"state_dict_type": kind, "async_save": background}
        for epochs, resume in ((1, None), (3, "last")):
            save = ModelCheckpoint(tmp_path, "{epoch}", save_last="link")
            train(Saved, "zero2", settings, save=save, resume=resume, max_epochs=epochs)
        return steps

    assert run_ranks(2, check) == [[8, 12], []]
    assert sorted(os.listdir(tmp_path)) == ["epoch=2.ckpt", "last.ckpt"]


@pytest.mark.parametrize(("kind", "victim"), [("full", 0), ("sharded", 0), ("sharded", 1)])
def test_a_kill_while_overwriting_leaves_the_previous_checkpoint(tmp_path, kind, victim):
    path, settings = tmp_path / "last.ckpt", {"state_dict_type": kind}

    def die_in_the_second_save():
        def limit(trainer, _):
            if trainer.current_epoch == 1 and trainer.global_rank == victim:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system kills a process that writes more
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

        train(
            Saved,
            "zero2",
            settings,
            save=path,
            max_epochs=2,
            callbacks=[LambdaCallback(on_train_epoch_start=limit)],
        )

    def resume():
        resumed = final_weights(Saved, "zero2", settings, resume=path, save=path, max_epochs=2)
        assert_close(resumed, final_weights(Saved, "zero2", max_epochs=2), 0)

    with pytest.raises(RankError):
        run_ranks(2, die_in_the_second_save)
    assert step_of(path) == 4
    run_ranks(2, resume)
    assert step_of(path) == 8
    assert len(list(tmp_path.rglob("*"))) == (1 if kind == "full" else 4)  # no leftovers


@now_and_in_background
@pytest.mark.parametrize(("kind", "victim"), [("full", 0), ("sharded", 1)])
def test_a_full_disk_on_one_rank_reaches_all(tmp_path, kind, victim, background):
    def check():
        def limit(trainer, _):
            if trainer.current_epoch == 1 and trainer.global_rank == victim:
                trainer.strategy._checkpointer.store.wait()
                resource.setrlimit(resource.RLIMIT_FSIZE, (9000, resource.RLIM_INFINITY))

        with pytest.raises((OSError, CheckpointError), match="File too large"):
            settings = {"state_dict_type": kind, "async_save": background}
            save, callbacks = (
                ModelCheckpoint(tmp_path, "{epoch}"),
                [LambdaCallback(on_train_epoch_start=limit)],
            )
            train(Saved, "zero2", settings, save=save, callbacks=callbacks, max_epochs=2)

    run_ranks(3, check, deadline=30)
    assert [step_of(path) for path in tmp_path.glob("*.ckpt")] == [4]


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")

    def save():
        for kind in FORMATS:
            train(Saved, "zero2", {"state_dict_type": kind}, save=folder / f"{kind}.ckpt")

    run_ranks(2, save)
    return folder


def test_damage_is_named_on_every_rank_before_anything_is_loaded(tmp_path, intact):
    values = torch.load(intact / "full.ckpt")["state_dict"]["blocks.0.0.weight"].numpy().tobytes()[:16]

    def flip(path):
        assert values in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(values, bytes(16)))

    def cut(path):
        os.truncate(path, path.stat().st_size // 2)

    damages = [
        ("full.ckpt", flip, "damaged.*Bad CRC"),
        ("full.ckpt", cut, "damaged"),
        ("full.ckpt", lambda path: path.write_bytes(b""), "damaged or is not a checkpoint"),
        ("sharded.ckpt/__0_*", flip, r"damaged: 'state_dict.blocks.0.0.weight' in '__0_"),
        ("sharded.ckpt/__1_*", cut, "damaged.*__1_.*cut short"),
        ("sharded.ckpt/__1_*", os.remove, "damaged.*__1_.*No such file"),
        ("sharded.ckpt/.metadata", cut, r"damaged: '.metadata'"),
        ("sharded.ckpt/.metadata", os.remove, "never finished"),
    ]
    for number, (pattern, damage, _) in enumerate(damages):
        damage(*shutil.copytree(intact, tmp_path / str(number)).glob(pattern))

    def check():
        for number, (pattern, _, message) in enumerate(damages):
            model, path = Saved(2), tmp_path / str(number) / pattern.partition("/")[0]
            with pytest.raises(CheckpointError, match=message) as caught:
                make_trainer(make_strategy(2), max_epochs=2).fit(model, ckpt_path=path)
            assert str(path) in str(caught.value)
            assert_close(weights_of(model), weights_of(Saved(2)), 0)

    run_ranks(2, check)


class Wider(Saved):
    def build(self):
        super().build()
        self.spare = nn.Linear(WIDTH, 5)


class Deeper(Saved):
    def build(self):
        super().build()
        self.extra = nn.Linear(2, 2)


class Regrouped(Saved):
    def optimizer(self, params):
        return super().optimizer(self.head.parameters())


class WithSGD(Saved):
    def optimizer(self, params):
        return torch.optim.SGD(params, 0.1, 0.9)


@both_formats
def test_a_checkpoint_of_another_model_is_named(intact, kind):
    def check():
        path = intact / f"{kind}.ckpt"
        for case, message in [
            (Wider, r"'spare.weight' has shape \[2, 12\] there and \[5, 12\] here"),
            (Deeper, "'extra.weight' is missing"),
        ]:
            for name in ("ddp", "zero3"):
                model = case(2)
                with pytest.raises(CheckpointError, match=f"{kind}.ckpt' does not fit: {message}"):
                    make_trainer(strategy_named(name)).fit(model, ckpt_path=path)
                assert name != "ddp" or torch.equal(model.head.weight, case(2).head.weight)
        for case, message in [(Regrouped, r"groups of \[17\] parameters"), (WithSGD, "it is not SGD")]:
            with pytest.raises(CheckpointError, match=message):
                train(case, "zero2", resume=path, max_epochs=2)

    run_ranks(2, check)


def test_misshapen_optimizer_state_and_a_newer_format_are_named(tmp_path, intact):
    checkpoint = torch.load(intact / "full.ckpt")
    checkpoint["optimizer_states"][0]["state"][1]["exp_avg"] = torch.zeros(7, 7)
    torch.save(checkpoint, tmp_path / "misshapen.ckpt")
    checkpoint["lightning_dp"]["format_version"] = 99
    torch.save(checkpoint, tmp_path / "newer.ckpt")

    def check():
        for name, message in [
            ("misshapen", r"'exp_avg' of 'transposed' has shape \[7, 7\]"),
            ("newer", "format version 99"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                train(Saved, "zero2", resume=tmp_path / f"{name}.ckpt", max_epochs=2)

    run_ranks(2, check)


def test_either_format_replaces_the_other_but_not_a_folder_of_other_files(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/keep.txt").touch()

    def check():
        for kind in (*FORMATS, "full"):
            trainer = train(Saved, "zero2", {"state_dict_type": kind})
            trainer.save_checkpoint(tmp_path / "one.ckpt", weights_only=kind == "sharded")
            assert (tmp_path / "one.ckpt").is_dir() == (kind == "sharded") and step_of(
                tmp_path / "one.ckpt"
            ) == 4
            with pytest.raises((IsADirectoryError, CheckpointError), match="holds other files"):
                trainer.save_checkpoint(tmp_path / "notes")

    run_ranks(2, check)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["keep.txt", "notes", "one.ckpt"]


def test_a_folder_needs_a_shared_file_system(tmp_path):
    def check():
        trainer = train(Saved, "zero2", {"state_dict_type": "sharded"})
        (tmp_path / str(dist.get_rank())).mkdir()
        os.chdir(tmp_path / str(dist.get_rank()))
        with pytest.raises(CheckpointError, match=r"cannot see what ranks \[1\] wrote"):
            trainer.save_checkpoint("relative.ckpt")

    run_ranks(2, check)


@both_formats
def test_fsspec_urls(tmp_path, kind):
    class Remote(DirFileSystem):
        protocol = "remote"

        def __init__(self):
            super().__init__(str(tmp_path), fsspec.filesystem("file"))

    def check():
        fsspec.register_implementation("remote", Remote)
        save = ModelCheckpoint("remote://run", "{epoch}", save_last=True)
        train(Saved, "zero2", {"state_dict_type": kind}, save=save, max_epochs=2)
        resumed = final_weights(Saved, "zero3", resume="remote://run/last.ckpt", max_epochs=3)
        assert_close(resumed, final_weights(Saved, "ddp", max_epochs=3))

    run_ranks(2, check)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=1.ckpt", "last.ckpt"]


def test_a_custom_checkpoint_io_gets_the_full_state(tmp_path):
    class Renaming(CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, f"{path}.mine")

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return torch.load(f"{path}.mine")

        def remove_checkpoint(self, path):
            os.remove(f"{path}.mine")

    def check():
        settings = {"checkpoint_io": Renaming()}
        train(Saved, "zero3", settings, save=ModelCheckpoint(tmp_path, "{epoch}"), max_epochs=2)
        resumed = final_weights(Saved, "zero3", settings, tmp_path / "epoch=1.ckpt", max_epochs=3)
        assert_close(resumed, final_weights(Saved, "zero3", max_epochs=3), 0)
        with pytest.raises(ValueError, match="cannot write through Renaming"):
            train(Saved, "zero3", {"state_dict_type": "sharded"}, plugins=[Renaming()])

    run_ranks(2, check)
    assert os.listdir(tmp_path) == ["epoch=1.ckpt.mine"]


def test_set_up_warns_if_the_full_state_will_not_fit():
    def check():
        storage.available_bytes = lambda: 1000
        trainer = make_trainer(make_strategy(3))
        with pytest.warns(UserWarning, match='GiB free. Use `state_dict_type="sharded"`'):
            trainer.fit(Saved())

    assert storage.available_bytes() > 2**20
    run_ranks(1, check)


@pytest.mark.parametrize(
    "settings", [{"state_dict_type": "local"}, {"async_save": "yes"}, {"save_trainable_only": 1}]
)
def test_bad_arguments_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        make_strategy(2, **settings)
