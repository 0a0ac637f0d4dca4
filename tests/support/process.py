"""Prepare pytest's process so that ranks can be forked from it."""

import logging
import os
import sys
from contextlib import suppress
from unittest import mock

import torch
import torch._dynamo  # imported once here, so that forked ranks start at once

from lightning_dp.comm import shared_memory
from lightning_dp.comm.groups import TRANSPORTS
from tests.support import sequences
from tests.support.poison import PoisonTransport


def prepare(transport):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # counts GPUs without making a fork unsafe
    if torch.version.cuda and torch.cuda._device_count_nvml() < 0:  # with no driver, that count would do so
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning raises the count again in each rank
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    # Or two threads of a forked rank may race to replace it, and abort.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    shared_memory._SMALLEST_BYTES = 1  # or the tests' buckets would all travel by `p2p`
    with suppress(ImportError):
        import s3fs  # noqa: F401  # or Lightning would import it in every rank
    sequences.record()
    TRANSPORTS["poison"] = TRANSPORTS[transport] if transport else PoisonTransport


def cuda_hidden():
    """Some packages initialise CUDA when they are imported, after which no forked rank could use it."""
    return mock.patch.object(torch.cuda, "is_available", lambda: False)
