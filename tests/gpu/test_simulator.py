"""The simulator fails on planted faults, and passes their mended twins."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_dp.comm import streams
from tests.simulated_gpu import library
from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, fit

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


def forked_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def result_of_another_stream(mended):
    values = torch.ones(4, device="cuda")
    with torch.cuda.stream(side := forked_stream()):
        values.mul_(2)
    if mended:
        torch.cuda.current_stream().wait_stream(side)
    return values + 1


def input_of_another_stream(mended):
    values = torch.ones(4, device="cuda")
    with torch.cuda.stream(side := forked_stream()):
        values.sum()
    if mended:
        values.record_stream(side)
    del values
    return torch.zeros(4, device="cuda")


def tensors_in_two_places(mended):
    return torch.ones(4, device="cuda:0") + torch.ones(4, device="cuda:0" if mended else "cuda:1")


def source_of_an_upload(mended):
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    if mended:
        torch.cuda.synchronize()
    pinned.zero_()


def target_of_a_download(mended):
    values = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    if mended:
        torch.cuda.current_stream().synchronize()
    assert values.tolist() == [1] * 4, "not there yet"


def resized_storage(mended):
    values = torch.ones(4, device="cuda")
    values.untyped_storage().resize_(16 if mended else 0)
    return values.sum()


def asynchronous_collective(mended):
    work = dist.all_reduce(values := torch.ones(4, device="cuda"), async_op=True)
    if mended:
        work.wait()
    return values + 1


def tensor_given_to_nccl(mended):
    dist.all_reduce(torch.ones(4, device="cuda" if mended else "cpu"))


def order_on_one_communicator(mended):
    values = torch.ones(4, device="cuda")
    calls = [lambda: dist.all_reduce(values), lambda: dist.broadcast(values, 0)]
    for call in calls if mended or dist.get_rank() else reversed(calls):
        call()


def order_across_communicators(mended):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if mended or dist.get_rank() else reversed(groups):
        dist.all_reduce(torch.ones(4, device="cuda"), group=group)


def both_send_first(mended):
    peer, (sent, received) = 1 - dist.get_rank(), torch.ones(2, 4, device="cuda")
    operations = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    works = dist.batch_isend_irecv(operations) if mended else [op.op(op.tensor, peer) for op in operations]
    for work in works:
        work.wait()


FAULTS = {
    result_of_another_stream: "race: the read at tests/gpu/test_simulator.py",
    input_of_another_stream: "early free",
    tensors_in_two_places: "Expected all tensors to be on the same device",
    source_of_an_upload: "the host changed memory during its upload",
    target_of_a_download: "not there yet",
    resized_storage: "illegal memory access",
    asynchronous_collective: "race: the read",
    tensor_given_to_nccl: "No backend type associated with device type cpu",
    order_on_one_communicator: "different orders",
    order_across_communicators: "different orders",
    both_send_first: "different orders",
}


@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_planted_fault_fails_and_its_mended_twin_passes(program):
    run_ranks(2, program, mended=True)
    with pytest.raises(RankError, match=FAULTS[program]):
        run_ranks(2, program, mended=False, deadline=20)


@pytest.mark.parametrize("stage", [0, 3, "fsdp2"])
def test_a_dropped_wait_for_a_collective_fails(stage, monkeypatch):
    monkeypatch.setattr(streams.Queued, "__call__", lambda _: None)
    with pytest.raises(RankError, match=r"race: .*comm/transport\.py"):
        run_ranks(2, fit, Case, 2, stage)


def test_a_launch_that_does_not_wait_for_its_input_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(RankError, match=r"race: .*comm/transport\.py.*engine/gradients\.py"):
        run_ranks(2, fit, Case, 2, 0)


def test_cuda_does_not_survive_a_fork():
    def fork_after_use():
        torch.cuda.get_device_capability()
        if os.fork() == 0:
            try:
                torch.ones(1, device="cuda")
            except RuntimeError as error:
                Path("error").write_text(str(error))
            os._exit(0)
        os.wait()
        return Path("error").read_text()

    assert "Cannot re-initialize CUDA in forked subprocess" in run_ranks(None, fork_after_use)[0]


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_BUILDS", tmp_path)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(library.UnavailableError, match=r"needs a C\+\+20 compiler"):
        library.build()
