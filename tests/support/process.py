"""Prepare pytest's process so that ranks can be forked from it."""

import gc
import logging
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from unittest import mock

import torch
from lightning.fabric.utilities import registry

from lightning_dp.comm import shared_memory
from lightning_dp.comm.groups import TRANSPORTS
from tests.support import sequences
from tests.support.poison import PoisonTransport

# Imported once here, since each forked rank would otherwise import them again.
_PRELOADED = (
    "encodings.idna",
    "s3fs",
    "torch._dynamo",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
)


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
    # All ranks inherit this. Without it, a woken Gloo thread spins on a lock whose holder it displaced.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    shared_memory._SMALLEST_BYTES = 1  # or the tests' buckets would all travel by `p2p`
    for name in _PRELOADED:
        with suppress(ImportError):
            import_module(name)
    # Every new Trainer would read the metadata of all installed packages.
    registry.entry_points = cache(registry.entry_points)
    registry.entry_points(group="lightning.pytorch.callbacks_factory")
    _freeze_heap_in_children()
    sequences.record()
    TRANSPORTS["poison"] = TRANSPORTS[transport] if transport else PoisonTransport


def _freeze_heap_in_children():
    """Hide the inherited objects from the garbage collector of each process forked from this one.

    A full collection in a forked rank writes to every inherited object and so copies the whole heap,
    which takes longer than most tests. What a rank itself forks is left alone, since the package must
    look after that.
    """
    parent = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.getppid() == parent and gc.freeze())


def cuda_hidden():
    """Some packages initialise CUDA when they are imported, after which no forked rank could use it."""
    return mock.patch.object(torch.cuda, "is_available", lambda: False)
