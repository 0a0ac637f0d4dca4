"""What a strategy costs a rank, and the clock on which its step is played through."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_dp.cli.plan.settings import CPU_SOCKET_SPEED


def pinned_bytes(nbytes: int) -> int:
    """torch rounds each block of pinned memory up to a power of two."""
    return 1 << (nbytes - 1).bit_length() if nbytes else 0


@dataclass
class State:
    """Bytes that last from step to step."""

    weights: float = 0
    gradients: float = 0
    masters: float = 0
    optimizer: float = 0

    @property
    def total(self) -> int:
        return round(self.weights + self.gradients + self.masters + self.optimizer)


@dataclass
class Estimate:
    """For the busiest rank, and for one optimizer step."""

    name: str
    strategy: str
    arguments: dict[str, Any]
    recompute: bool
    device: State = field(default_factory=State)
    host: State = field(default_factory=State)
    working: int = 0
    host_working: int = 0
    activations: int = 0
    sent_within: float = 0
    sent_between: float = 0
    """To other replicas, under DiLoCo and hybrid sharding."""
    step_seconds: float = 0
    waiting_seconds: float = 0
    """For the network."""
    exact: bool = True

    @property
    def device_bytes(self) -> int:
        return self.device.total + self.working + self.activations

    @property
    def host_bytes(self) -> int:
        return self.host.total + self.host_working

    @property
    def sent(self) -> float:
        return self.sent_within + self.sent_between

    def add(self, timeline: "Timeline", times: int = 1) -> None:
        self.sent_within += times * timeline.sent
        self.step_seconds += times * timeline.now
        self.waiting_seconds += times * timeline.waited


class Transfer(NamedTuple):
    sent: int
    seconds: float
    """On the link."""
    codec_seconds: float = 0
    """On the device, which cannot train meanwhile."""


class Timeline:
    """A device that computes, and a link that carries one collective after the other."""

    def __init__(self, accelerator: str) -> None:
        self._seconds_a_byte = 1 / CPU_SOCKET_SPEED if accelerator == "cpu" else 0
        self.now = self.waited = self.link_free = 0.0
        self.sent = 0

    def compute(self, seconds: float) -> None:
        self.now += seconds

    def start(self, transfer: Transfer) -> float:
        """Returns when it will be done."""
        self.now += transfer.codec_seconds
        self.sent += transfer.sent
        self.link_free = max(self.link_free, self.now) + transfer.seconds
        self.now += transfer.sent * self._seconds_a_byte
        return self.link_free

    def wait(self, until: float) -> None:
        self.waited += max(until - self.now, 0)
        self.now = max(self.now, until)
