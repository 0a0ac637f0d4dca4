"""Two nodes, each in a network namespace of its own, joined by a veth pair and by nothing else.

The namespaces have no names, so they and the pair end with their processes, however a test ends.
"""

import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_dp.comm.errors import PeersLostError
from tests.support.jobs import run_job
from tests.support.training import Case, assert_same, make_strategy, make_trainer, one_process, weights_of

IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
NEW_USER, NEW_NETWORK = 0x10000000, 0x40000000
NOT_ALLOWED = 77


def ip(arguments):
    return subprocess.run([IP, *arguments.split()], check=True, capture_output=True).stdout


def unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(os.strerror(ctypes.get_errno()))


def isolate():
    """Enter a new network namespace, with the right to make more, and put a veth pair into it."""
    user, group = os.geteuid(), os.getegid()
    try:
        unshare(NEW_NETWORK)
    except OSError:
        unshare(NEW_USER | NEW_NETWORK)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    ip("link add name node0 type veth peer name node1")


def cluster(train):
    try:
        isolate()
    except (OSError, subprocess.CalledProcessError):
        sys.exit(NOT_ALLOWED)
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(3, timeout=60)

    def node(rank):
        unshare(NEW_NETWORK)
        ready.wait()
        ready.wait()  # for the end of the pair
        for command in (
            f"address add 10.0.0.{rank + 1}/24 dev node{rank}",
            f"link set node{rank} up",
            "link set lo up",
        ):
            ip(command)
        os.environ.update(
            MASTER_ADDR="10.0.0.1", MASTER_PORT="29500", NODE_RANK=str(rank), GLOO_SOCKET_IFNAME=f"node{rank}"
        )
        train(rank)

    nodes = [context.Process(target=node, args=(rank,)) for rank in range(2)]
    for process in nodes:
        process.start()
    ready.wait()
    for rank, process in enumerate(nodes):
        ip(f"link set node{rank} netns {process.pid}")
    ready.wait()
    for process in nodes:
        process.join()


def on_two_hosts(train):
    if sys.platform != "linux" or IP is None or run_job(partial(cluster, train)) == [NOT_ALLOWED]:
        pytest.skip("needs iproute2, and the right to create network namespaces")


def two_nodes(stage):
    return make_trainer(make_strategy(stage, transport="auto"), num_nodes=2, devices=1)


def test_training_across_two_hosts(tmp_path):
    def train(rank):
        results = []
        for stage in (0, 3, "fsdp2"):
            trainer = two_nodes(stage)
            trainer.fit(model := Case(2))
            results.append({"weights": weights_of(model), "seen": []})
        (link,) = json.loads(ip(f"-json -stats link show node{rank}"))
        assert link["stats64"]["tx"]["bytes"] > trainer.strategy.traffic.bytes_sent > 0
        torch.save(results, tmp_path / f"{rank}.pt")

    on_two_hosts(train)
    expected = one_process(Case, 2)
    for results in zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True):
        assert_same(results, expected)


def test_a_death_is_named_on_the_other_host(tmp_path):
    class Dying(Case):
        def on_after_backward(self):
            if (self.global_rank, self.global_step) == (0, 2):
                os.kill(os.getpid(), signal.SIGKILL)

    def train(rank):
        with pytest.raises(PeersLostError) as caught:
            two_nodes(2).fit(Dying(2))
        (tmp_path / "error").write_text(str(caught.value))

    on_two_hosts(train)
    assert (tmp_path / "error").read_text().startswith("Rank 0 ended without raising an error")
