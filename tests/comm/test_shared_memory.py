"""What is particular to shared memory: who can reach it, what it leaves, and when it gives way."""

import gc
import os
import resource
import signal
import stat
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_dp.comm import shared_memory
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.groups import _sever, open_transport
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.root_cause import is_cut_off
from lightning_dp.comm.transport import Traffic
from tests.support.ranks import run_ranks
from tests.support.training import (
    STRATEGIES,
    Case,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memory files")
NOBODY = 65534


def connect(name="shared_memory"):
    return open_transport(name, dist.group.WORLD, torch.device("cpu"), Traffic())


def test_auto_keeps_gradients_off_the_wire_and_weights_out_of_shared_memory():
    def train():
        post, largest, shared = P2PTransport._start, [], []

        def watched(transport, receives, sends):
            largest.extend(tensor.nbytes for tensor, _ in sends)
            return post(transport, receives, sends)

        P2PTransport._start = watched
        for strategy in STRATEGIES:
            make_trainer(make_strategy(strategy, transport="auto")).fit(model := Case(2))
            lasting = [] if strategy == 3 else model.state_dict().values()  # stage 3 lends gathered copies
            weights = [getattr(value, "_local_tensor", value) for value in lasting]
            shared += [strategy for value in weights if shared_memory.locate_segment(value).pid]
        return max(largest), shared

    assert run_ranks(2, train) == [(72, [])] * 2  # the integers that say where to find a rank


@pytest.mark.parametrize("nbytes", [2**20, 2**22 + 100])
def test_a_segment_has_no_name_and_goes_with_its_last_view(nbytes):
    def create():
        names, descriptors = os.listdir("/dev/shm"), os.listdir("/proc/self/fd")
        view = shared_memory.create_segment(nbytes)[8:]
        address = shared_memory.locate_segment(view)
        status = os.fstat(address.descriptor)
        assert (status.st_nlink, stat.S_IMODE(status.st_mode), address.offset) == (0, 0o600, 8)
        assert not [name for name in set(os.listdir("/dev/shm")) - set(names) if "lightning" in name]
        with pytest.raises(FileNotFoundError):
            shared_memory.Remote(address._replace(token=address.token ^ 1))
        shared_memory.Remote(address).write(len(view) - 2, memoryview(b"\x07\x09"))
        assert view[-3:].tolist() == [0, 7, 9]
        del view
        assert os.listdir("/proc/self/fd") == descriptors
        assert "lightning_dp_" not in Path("/proc/self/maps").read_text()

    run_ranks(None, create)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can become another user")
def test_another_user_cannot_open_a_segment():
    def open_as_nobody():
        os.seteuid(NOBODY)
        with pytest.raises(PermissionError):
            shared_memory.Remote(address)
        os.seteuid(0)

    address = shared_memory.locate_segment(_kept := shared_memory.create_segment(4096))
    run_ranks(None, open_as_nobody)


@pytest.mark.parametrize("stage", [0, 3, "fsdp2"])
def test_runs_do_not_pile_up_models_segments_or_descriptors(stage):
    def count():
        counts = []
        for _ in range(3):
            fit(Case, 2, stage, {"transport": "shared_memory"})
            while gc.collect():
                pass
            models = sum(type(thing) is Case for thing in gc.get_objects())
            counts.append((models, len(shared_memory._segments), len(os.listdir("/proc/self/fd"))))
        return counts

    for counts in run_ranks(2, count):
        assert all(third <= max(first, second) for first, second, third in zip(*counts, strict=True)), counts


def test_an_error_in_one_collective_fails_the_peers_and_those_behind_it():
    def reduce():
        transport = connect()
        buffers = [transport.allocate_transient(1000, torch.float32) for _ in range(3)]
        if transport.rank == 1:
            transport._average = lambda *_: 1 / 0
        for pending in [transport.all_reduce(buffer) for buffer in buffers]:
            with pytest.raises((PeersLostError, ZeroDivisionError)):
                pending.wait()
        return True

    assert run_ranks(2, reduce) == [True, True]


def test_a_peer_that_dies_in_a_collective_is_noticed():
    def reduce():
        transport = connect()
        buffer = transport.allocate_transient(1000, torch.float32)
        transport.all_reduce(buffer).wait()
        if transport.rank == 1:
            transport._average = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError) as caught:
            transport.all_reduce(buffer).wait()
        return is_cut_off(caught.value)

    assert run_ranks(2, reduce, lost=[1]) == [True, None]


@pytest.mark.parametrize("cause", ["timeout", "has failed"])
def test_waiting_for_a_peer_that_stays_away_ends(cause):
    def reduce():
        group = dist.new_group(timeout=timedelta(seconds=60))
        if cause == "timeout":
            group._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=3)
        transport = open_transport("shared_memory", group, torch.device("cpu"), Traffic())
        buffer = transport.allocate_transient(1000, torch.float32)
        transport.all_reduce(buffer).wait()
        if transport.rank == 0:
            pending = transport.all_reduce(buffer)
            if cause != "timeout":
                _sever(group)
            with pytest.raises(PeersLostError, match=cause):
                pending.wait()
        dist.barrier()

    run_ranks(2, reduce)


@pytest.mark.parametrize("name", ["shared_memory", "auto"])
@pytest.mark.parametrize("lacking", ["memory", "descriptors"])
def test_it_gives_way_when_one_rank_is_short(name, lacking):
    def train():
        if dist.get_rank() == 1 and lacking == "memory":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        elif dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 32,) * 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = fit(Case, 2, 2, {"transport": name})
        return result, any("gives way to 'p2p'" in str(warning.message) for warning in caught)

    results, warned = zip(*run_ranks(2, train), strict=True)
    assert_same(results, one_process(Case, 2))
    assert warned == (name == "shared_memory",) * 2


def test_it_is_refused_off_the_cpu():
    def open_on_gpu():
        with pytest.raises(ValueError, match="is for CPU ranks"):
            open_transport("shared_memory", dist.group.WORLD, torch.device("cuda"), Traffic())

    run_ranks(1, open_on_gpu)
