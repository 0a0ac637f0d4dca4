"""One rank's totals over some steps, and their way to the other ranks."""

import math
import re
import sys
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from lightning_dp.callbacks.efficiency.stopwatch import COMMUNICATION, PHASES
from lightning_dp.strategies._lightning import Trainer

OWN_PHASES = tuple(phase for phase in PHASES if phase != COMMUNICATION)


@dataclass
class Tally:
    rank: int
    steps: int = 0
    busy_steps: int = 0
    """Those in which it had data, which alone say how fast it is. Under `ldp_async`, its gradients."""
    samples: int = 0
    largest_step: int = 0
    tokens: Any = 0
    """It stays on the device if the user's counter returns a tensor."""
    bytes_sent: int = 0
    peak_memory: int = 0
    own_squares: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    own_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(OWN_PHASES, 0.0))

    def add(
        self, seconds: dict[str, float], sent: int, samples: int, tokens: Any, gradients: int = 1
    ) -> None:
        self.steps += 1
        self.bytes_sent += sent
        for phase in PHASES:
            self.seconds[phase] += seconds[phase]
        if samples:
            self.busy_steps += gradients
            self.samples += samples
            self.tokens = self.tokens + tokens
            self.largest_step = max(self.largest_step, samples // gradients)
            self.own_squares += (sum(seconds.values()) - seconds[COMMUNICATION]) ** 2 / gradients
            for phase in OWN_PHASES:
                self.own_seconds[phase] += seconds[phase]

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def own_work(self, phases: tuple[str, ...] = OWN_PHASES) -> float:
        """The seconds that a step takes without its waits."""
        return sum(self.own_seconds[phase] for phase in phases) / self.busy_steps

    def own_work_error(self) -> float:
        """The standard error of `own_work`."""
        variance = max(0.0, self.own_squares / self.busy_steps - self.own_work() ** 2)
        return math.sqrt(variance / (self.busy_steps - 1)) if self.busy_steps > 1 else math.inf

    def finished(self, device: torch.device) -> "Tally":
        return replace(self, tokens=float(self.tokens), peak_memory=_peak_memory(device))


_NUMBERS = [f.name for f in fields(Tally) if not f.name.endswith("seconds")]
_REAL = ("tokens", "own_squares")


def gather(trainer: Trainer, own: Tally) -> list[Tally]:
    """The tallies of the ranks that the strategy's collectives span. All of those must call it."""
    if trainer.world_size == 1:
        return [own]
    row = [1, *(getattr(own, name) for name in _NUMBERS), *own.seconds.values(), *own.own_seconds.values()]
    table = torch.zeros(trainer.world_size, len(row), dtype=torch.float64, device="cpu")
    table[trainer.global_rank] = torch.tensor(row, dtype=torch.float64, device="cpu")
    # Not `all_gather`, with which torch warns of a deprecation.
    table = trainer.strategy.reduce(table.to(trainer.strategy.root_device), reduce_op="sum")
    return [_unpack(values) for is_present, *values in table.tolist() if is_present]


def _unpack(values: list[float]) -> Tally:
    rest = iter(values)
    numbers: dict[str, Any] = {name: next(rest) if name in _REAL else int(next(rest)) for name in _NUMBERS}
    seconds, own_seconds = ({phase: next(rest) for phase in phases} for phases in (PHASES, OWN_PHASES))
    return Tally(**numbers, seconds=seconds, own_seconds=own_seconds)


def _peak_memory(device: torch.device) -> int:
    """Of the whole process so far: resetting a device's peak would disturb others who read it."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "linux":  # where `ru_maxrss` begins at the peak of the process that started this one
        return 1024 * sum(map(int, re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())))
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0
