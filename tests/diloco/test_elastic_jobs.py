"""Two elastic jobs at one store, and a store that can be read but not written."""

import errno
import os
import signal
import sys
from pathlib import Path

import pytest

from lightning_dp.diloco.elastic.store import FolderStore
from tests.support.elastic import (
    Scripted,
    after,
    assert_agree,
    die,
    fit,
    job_of,
    wait_for_a_joiner,
    wait_until,
)

ELASTIC = {"min_replicas": 1, "sync_every": 2}


def fit_as(script, name=None, argv=(), **strategy):
    Scripted.script, sys.argv = script, ["train.py", *argv]
    os.environ.update({"LIGHTNING_DP_JOB": name} if name else {})
    return fit(Scripted, ELASTIC | strategy)


def start_stranger(job, folder, ranks, **settings):
    """Another job with the same port and the same temporary folder. Returns how its ranks ended."""
    with job_of(folder, 2) as stranger:
        stranger.environment = job.environment
        stranger.start(ranks, fit_as, {}, **settings)
        return [stranger.outcome(rank) for rank in ranks]


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (None, None, "is running already"),
        ("a", "b", "Another job, which is 'a',"),
        (None, "b", "Another job"),
        ("a", None, "Another job"),
    ],
)
def test_a_second_job_is_refused_and_the_first_is_unharmed(tmp_path, ours, theirs, message):
    with job_of(tmp_path / "a", 2) as job:
        job.start([0, 1], fit_as, {(0, 4): after("refused")}, ours)
        job.await_file("1.at4")
        for outcome in start_stranger(job, tmp_path / "b", [0, 1], name=theirs):
            assert message in outcome["text"] and "MASTER_PORT" in outcome["text"]
        (job.folder / "refused").touch()
        assert_agree(results := job.results([0, 1]))
        assert [result["steps"] for result in results] == [list(range(12))] * 2
        assert results[0]["replicas"][-1] == 2
        later = start_stranger(job, tmp_path / "b", [0, 1], name=theirs, argv=["--lr=2"])
        assert [result["steps"] for result in later] == [list(range(12))] * 2


def test_a_dead_replicas_slot_goes_to_the_same_command_only(tmp_path):
    with job_of(tmp_path / "a", 2) as job:
        job.start([0], fit_as, {(0, 6): lambda: (after("refused")(), wait_for_a_joiner())}, argv=["--rank=0"])
        job.start([1], fit_as, {(1, 3): die}, argv=["--rank=1"])
        job.await_file("0.at6")
        (outcome,) = start_stranger(job, tmp_path / "b", [1], argv=["--rank=1", "--data=other"])
        assert "other command-line arguments" in outcome["text"]
        (job.folder / "refused").touch()
        job.start([1], fit_as, {}, argv=["--rank=1"])
        assert_agree(job.results([0, 1]))


def test_of_two_jobs_that_start_together_one_runs_whole(tmp_path):
    with job_of(tmp_path / "a", 2) as first, job_of(tmp_path / "b", 2) as second:
        second.environment = first.environment
        script = {(0, 4): lambda: after(tmp_path / "refused")()}
        for rank in range(2):
            for job in (first, second)[:: 1 - 2 * rank]:
                job.start([rank], fit_as, script, job.folder.name)
        wait_until(lambda: any(not job.processes[0].is_alive() for job in (first, second)))
        loser, winner = (first, second) if not first.processes[0].is_alive() else (second, first)
        assert all("Another job" in loser.outcome(rank)["text"] for rank in range(2))
        (tmp_path / "refused").touch()
        assert_agree(winner.results([0, 1]))


@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_store_that_cannot_be_written_ends_the_run_with_its_models_saved(tmp_path, is_signalled):
    def fill_the_disk():
        def fail(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        FolderStore._put = fail
        if is_signalled:
            os.kill(os.getpid(), signal.SIGTERM)

    with job_of(tmp_path, 2) as job:
        script = dict.fromkeys([(0, 3), (1, 3)], fill_the_disk)
        job.start([0, 1], fit_as, script, heartbeat_timeout=100 if is_signalled else 2)
        for rank in range(2):
            assert "No space left on device" in job.outcome(rank)["text"]
            assert list(Path(tmp_path).glob(f"replica_{rank}_step_*.ckpt"))
