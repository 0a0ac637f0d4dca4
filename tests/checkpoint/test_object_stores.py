"""Checkpoints on S3, against a server on loopback."""

import os
import secrets
import signal

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_dp.checkpoint import folder_reader
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.storage import Location
from tests.checkpoint.test_checkpoint_storage import step_of
from tests.checkpoint.test_checkpoints import Saved, assert_close, final_weights, train
from tests.support import s3
from tests.support.ranks import run_ranks

SHARDED = {"state_dict_type": "sharded"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    server.reset()
    server.make_bucket(name := f"bucket-{secrets.token_hex(4)}")
    return f"s3://{name}"


def objects(bucket):
    fs = fsspec.filesystem("s3")
    fs.invalidate_cache()
    return {path.partition("/")[2]: info["size"] for path, info in fs.find(bucket, detail=True).items()}


def set_rules(server, *rules):
    dist.barrier()
    if dist.get_rank() == 0:
        server.reset(*rules)
    dist.barrier()


def saver(bucket):
    return ModelCheckpoint(f"{bucket}/run", "{epoch}", save_last=True)


@pytest.mark.parametrize(("kind", "background"), [("full", True), ("sharded", False)])
def test_last_resumes_although_requests_fail_once_and_nothing_is_copied(server, bucket, kind, background):
    def check():
        settings = {"state_dict_type": kind, "async_save": background}
        assert train(Saved, "zero2", settings, "last", saver(bucket)).ckpt_path is None
        set_rules(server, {"pattern": r"^(PUT|GET) .*last\.ckpt", "status": 500, "times": 1})
        trainer = train(Saved, "zero2", settings, "last", saver(bucket), max_epochs=2)
        assert trainer.ckpt_path == f"{bucket}/run/last.ckpt"
        assert_close(trainer.lightning_module.state_dict(), final_weights(Saved, "zero2", max_epochs=2), 0)
        assert {name.split("/")[1] for name in objects(bucket)} == {"epoch=1.ckpt", "last.ckpt"}
        assert len(objects(bucket)) == (2 if kind == "full" else 6)

    run_ranks(2, check)
    assert any(request["status"] == 500 for request in server.requests())
    assert not any(request["copies"] for request in server.requests())


@pytest.mark.parametrize("resume", ["hpc", "last", None])
def test_a_preempted_run_resumes_from_its_folder_and_not_from_an_unfinished_one(bucket, resume):
    def run(*callbacks, resume=None):
        callbacks = [*callbacks, *([OnExceptionCheckpoint(f"{bucket}/run")] if on_exception else [])]
        save = saver(bucket) if uses_last else None
        settings = {"default_root_dir": f"{bucket}/run", "enable_checkpointing": on_exception}
        return train(Saved, "zero2", SHARDED, resume, save, callbacks=callbacks, **settings)

    def check():
        def stop(trainer, *_):
            if trainer.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)

        with pytest.raises(SIGTERMException):
            run(LambdaCallback(on_train_batch_start=stop))
        for name in ("hpc_ckpt_9.ckpt", "last-v1.ckpt"):
            fsspec.filesystem("s3").pipe(f"{bucket}/run/{name}/__0_0.distcp", b"half a save")
        dist.barrier()
        steps = []
        trainer = run(LambdaCallback(on_train_start=lambda t, _: steps.append(t.global_step)), resume=resume)
        assert steps == [2]
        assert_close(trainer.lightning_module.state_dict(), final_weights(Saved, "zero2"), 0)

    on_exception, uses_last = resume is None, resume == "last"
    run_ranks(2, check)


class Large(Saved):
    def build(self):
        super().build()
        self.blocks.extend(
            torch.nn.Sequential(torch.nn.Linear(12, 2000), torch.nn.Linear(2000, 12)) for _ in range(3)
        )


@pytest.mark.parametrize("name", ["zero3", "fsdp2", "ddp"])
def test_a_folder_is_read_once_in_parallel_requests(server, bucket, name):
    def check():
        train(Large, name, SHARDED, save=ModelCheckpoint(bucket, "one"))
        size = sum(size for path, size in objects(bucket).items() if path.endswith(".distcp"))
        set_rules(server, {"pattern": "^GET .*distcp", "delay": 0.1})
        resumed = final_weights(Large, name, resume=f"{bucket}/one.ckpt", max_epochs=2)
        assert_close(resumed, final_weights(Large, name, max_epochs=2), 0)
        return size

    size, _ = run_ranks(2, check)
    reads = server.requests("^GET .*distcp")
    # Under DDP each rank needs everything. Otherwise both need only small tensors and counters.
    assert size <= sum(read["sent"] for read in reads) <= (2 if name == "ddp" else 1.15) * size
    assert max(sum(other["start"] <= read["start"] < other["end"] for other in reads) for read in reads) > 4


def test_a_folder_loads_when_the_temporary_folder_has_no_room(bucket, monkeypatch):
    def check():
        train(Saved, "zero2", SHARDED).save_checkpoint(f"{bucket}/one.ckpt")
        resumed = final_weights(Saved, "zero2", resume=f"{bucket}/one.ckpt", max_epochs=2)
        assert_close(resumed, final_weights(Saved, "zero2", max_epochs=2), 0)

    monkeypatch.setattr(folder_reader, "_SPARE_DISK_BYTES", 2**62)
    run_ranks(1, check)


@pytest.mark.parametrize(
    ("before", "kind", "pattern"),
    [
        ("full", "full", "^PUT"),
        ("full", "full", "^POST .*uploadId"),
        ("sharded", "sharded", "^PUT .*__1_"),
        ("sharded", "sharded", r"^PUT .*\.meta"),
        ("sharded", "full", r"^PUT .*one\.ckpt\?"),
        ("full", "sharded", r"^PUT .*\.metadata\?"),
    ],
)
def test_a_failed_upload_raises_on_all_ranks_and_leaves_the_previous_checkpoint(
    server, bucket, before, kind, pattern
):
    def check():
        path = f"{bucket}/one.ckpt"
        train(Saved, "zero2", {"state_dict_type": before}).save_checkpoint(path)
        later = train(Saved, "zero2", {"state_dict_type": kind}, max_epochs=2)
        set_rules(server, {"pattern": pattern, "status": 500})
        with pytest.raises((OSError, CheckpointError), match=r"saving 's3://.*one\.ckpt'"):
            later.save_checkpoint(path)
        set_rules(server)
        assert step_of(path) == 4
        later.save_checkpoint(path)
        assert step_of(path) == 8 and len(objects(bucket)) == (1 if kind == "full" else 3)

    run_ranks(2, check)


def test_an_error_in_the_middle_of_a_file_uploads_none_of_it(bucket):
    def check():
        location = Location.of(f"{bucket}/file")
        location.fs.pipe(location.path, b"old")
        with pytest.raises(KeyError), location.replacing() as file:
            file.write(b"half")
            raise KeyError
        del file
        assert location.fs.cat_file(location.path) == b"old"

    run_ranks(None, check)


def test_a_failing_store_is_taken_neither_for_damage_nor_for_an_empty_folder(server, bucket):
    def check():
        train(Saved, "zero2", SHARDED, save=saver(bucket))
        set_rules(server, {"pattern": "^GET .*__1_", "status": 500})
        with pytest.raises(CheckpointError, match=r"The storage failed .* may be whole"):
            train(Saved, "zero2", SHARDED, "last", saver(bucket), max_epochs=2)
        for pattern in ("^GET .*list-type", r"^HEAD .*\.metadata"):
            set_rules(server, {"pattern": pattern, "status": 500})
            with pytest.raises(OSError):
                train(Saved, "zero2", SHARDED, "last", saver(bucket), max_epochs=2)
            assert not server.requests("^(PUT|POST|DELETE)")

    run_ranks(2, check)


def test_a_shard_that_is_cut_short_or_missing_is_named(bucket):
    def check():
        path, fs = f"{bucket}/one.ckpt", fsspec.filesystem("s3")
        train(Saved, "zero2", SHARDED).save_checkpoint(path)
        (shard,) = fs.glob(f"{path}/__0_*")
        for damage in (lambda: fs.pipe(shard, fs.cat(shard)[:10]), lambda: fs.rm(shard)):
            damage()
            with pytest.raises(CheckpointError, match=r"is damaged: .* in '__0_"):
                step_of(path)

    run_ranks(1, check)


def test_a_file_opens_without_the_right_to_list_the_bucket(server, bucket):
    def check():
        train(Saved, "zero2").save_checkpoint(f"{bucket}/one.ckpt")
        set_rules(server, {"pattern": r"list-type|\.metadata", "status": 403})
        assert step_of(f"{bucket}/one.ckpt") == 4

    run_ranks(1, check)
