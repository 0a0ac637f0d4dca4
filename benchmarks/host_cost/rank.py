"""Rank 0 of one contender at one world size. Each `report` ends one of its turns."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import Strategy
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.host_cost import meta_device
from benchmarks.host_cost.model import AdamModule
from benchmarks.host_cost.peers import RANKS_PER_NODE, Peers
from benchmarks.pacer import WARM_UP_STEPS, Pacer
from benchmarks.settings import Settings

SAVES = 3


@dataclass(frozen=True)
class Start:
    set_up_seconds: float
    """Until the first step begins."""
    collectives: int
    messages: int


@dataclass(frozen=True)
class RankZero:
    strategy: Callable[[int], Strategy]
    module: type[AdamModule]
    holds_shards: bool
    saves: bool
    world_size: int

    def __call__(self, settings: Settings, _: int, pacer: Pacer) -> None:
        meta_device.install()
        peers = Peers(self.world_size, self.holds_shards)
        peers.install()
        module = self.module(settings.blocks)
        trainer = Trainer(
            accelerator=meta_device.MetaAccelerator(),
            devices=RANKS_PER_NODE,
            num_nodes=self.world_size // RANKS_PER_NODE,
            strategy=self.strategy(self.world_size),
            precision=cast(Any, settings.precision),
            plugins=[LightningEnvironment()],
            callbacks=[_Turns(settings, pacer, peers, self.saves)],
            barebones=True,
            max_epochs=1,
            use_distributed_sampler=False,
        )
        steps = WARM_UP_STEPS + 2 + settings.rounds * settings.burst
        # With no length, which Lightning would sum over the ranks and read from the device.
        trainer.fit(module, (torch.zeros(16, dtype=torch.long) for _ in range(steps)))


class _Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not {torch.Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # a subclass comes back with plain tensors
        self.count += "c10d" in op.namespace and "wait" not in op.name()
        return op(*args, **kwargs or {})


class _Turns(Callback):
    """After the warm-up comes a step that is counted, then the timed steps, and then the saves."""

    def __init__(self, settings: Settings, pacer: Pacer, peers: Peers, saves: bool) -> None:
        self._settings, self._pacer, self._peers, self._saves = settings, pacer, peers, saves
        self._collectives = _Collectives()
        self._since = time.process_time()

    def on_train_start(self, *_: Any) -> None:
        self._set_up_seconds = time.process_time() - self._since

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        timed, burst = trainer.global_step - WARM_UP_STEPS - 1, self._settings.burst
        if timed == -1:
            self._peers.messages = 0
            self._collectives.__enter__()
        elif timed == 0:
            self._collectives.__exit__(None, None, None)
            self._report(Start(self._set_up_seconds, self._collectives.count, self._peers.messages))
        elif timed > 0 and timed % burst == 0:
            self._report((time.process_time() - self._since) / burst)
        if timed == self._settings.rounds * burst:
            for _save in range(SAVES * self._saves):
                self._report(self._time_a_save(trainer))
            os._exit(0)  # Lightning's teardown would copy the weights to the CPU

    def _time_a_save(self, trainer: Trainer) -> float:
        with tempfile.TemporaryDirectory() as parent:
            self._peers.write_their_files(folder := Path(parent, "last.ckpt"))
            start = time.process_time()
            trainer.save_checkpoint(folder)
            return time.process_time() - start

    def _report(self, result: object) -> None:
        self._pacer.report(result)
        self._since = time.process_time()
