"""The quantities of a plan: the hardware, the training job, and sizes and speeds as people type them."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_dp._values import show_scaled

_NUMBER = r"(?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_QUANTITY = re.compile(rf"\s*(?P<number>(?:{_NUMBER})(?:[eE][+-]?\d+)?)\s*(?P<unit>[A-Za-z/]*)\s*")
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_COUNTS = {
    **{"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12},
    **{"million": 1e6, "billion": 1e9, "trillion": 1e12},
}
_SECONDS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "min": 60}

USABLE_MEMORY = 0.9
"""The rest of a device is left to the runtime and to fragmentation."""
HOST_LINK = 25e9
"""Bytes a second between a GPU and its host: PCIe 4.0 x16."""
HOST_BANDWIDTH = 20e9
"""Bytes a second at which a rank's share of the CPUs streams through offloaded state."""
CPU_SOCKET_SPEED = 1e9
"""Bytes a second that a core exchanges over TCP. It cannot train meanwhile."""
GPU_CODEC_SPEED = 40e9
"""Values a second that a GPU encodes and decodes: some 50 bytes of memory traffic each, at 2 TB/s."""
LAUNCH_LATENCY, NODE_LATENCY, LINK_LATENCY = 14e-6, 1.9e-6, 4e-6
"""Seconds to start a collective, and for a hop inside a node and between nodes, as NCCL's tuner has them."""
PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true", "64-true")
_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


class PlanError(Exception):
    """Bad input. The message is all that the user needs."""


class Layout(NamedTuple):
    """How the ranks are divided. Tensor-parallel ranks are neighbours, then shards, replicas and stages."""

    replicas: int
    shards: int
    tensor: int = 1
    pipeline: int = 1
    schedule: str | None = None

    @property
    def data(self) -> int:
        """The number of data-parallel ranks."""
        return self.replicas * self.shards

    @property
    def splits_model(self) -> bool:
        return self.tensor * self.pipeline > 1


@dataclass(frozen=True)
class Wanted:
    """The parts of a layout that the user has fixed."""

    shards: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    schedule: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def allows(self, layout: Layout) -> bool:
        return all(value in (None, getattr(layout, name)) for name, value in vars(self).items())


class RankGroup(NamedTuple):
    """The ranks of a collective, and what the network gives each of them."""

    size: int
    leaves_node: bool
    speed: float
    send_latency: float
    gather_latency: float
    """That of a reduce-scatter too. Both go round a ring, so it grows with the size."""
    all_reduce_latency: float


@dataclass(frozen=True)
class Cluster:
    """The hardware that a plan is for."""

    ranks: int
    ranks_per_node: int
    device_memory: int
    host_memory: int
    """The CPU memory of one node."""
    link_speed: float
    """Bytes a second, each way: out of a node or, with no `node_link_speed`, out of each rank."""
    node_link_speed: float | None
    accelerator: str
    link_latency: float = LINK_LATENCY

    @property
    def nodes(self) -> int:
        return self.ranks // self.ranks_per_node

    @property
    def has_two_links(self) -> bool:
        return self.node_link_speed is not None and 1 < self.ranks_per_node < self.ranks

    @property
    def replica_size(self) -> int:
        """How many ranks share the fast link."""
        return self.ranks_per_node if self.has_two_links else 1

    def group(self, size: int, stride: int = 1) -> RankGroup:
        """A group of ranks that are `stride` apart, while all other ranks work in groups like it."""
        local = 1 if self.node_link_speed is None else min(size, max(self.ranks_per_node // stride, 1))
        nodes = math.ceil(size / local)
        speed = self.node_link_speed or self.link_speed
        if self.node_link_speed is not None and nodes > 1:
            # NCCL's ring leaves a node once. On CPUs, every rank sends to every other.
            leaving = (size - local) / (size - 1) if self.accelerator == "cpu" else 1 / local
            speed = min(speed, self.link_speed / (self.ranks_per_node * leaving))
        ring = (size - nodes) * NODE_LATENCY + (nodes - 1) * self.link_latency
        # An all-reduce may go up and down a tree of nodes instead, whose hops take twice as long.
        tree = (local - 1) * NODE_LATENCY + math.ceil(math.log2(nodes)) * 2 * self.link_latency
        hop = self.link_latency if nodes > 1 else NODE_LATENCY
        latencies = ((LAUNCH_LATENCY + hops) * (size > 1) for hops in (hop, ring, 2 * min(ring, tree)))
        return RankGroup(size, nodes > 1, speed, *latencies)


@dataclass(frozen=True)
class TrainingJob:
    """The training settings that a plan is for."""

    precision: str
    batch_size: int
    sequence_length: int
    accumulate_grad_batches: int
    activation_checkpointing: str
    activation_memory: int | None
    step_time: float | None
    tflops: float
    auto_wrap_policy: list[str] | None
    bucket_cap_mb: float | None
    compression: list[str]
    sync_every: int
    global_batch_size: int | None = None
    attention: str | None = None

    def samples(self, ranks: int) -> int:
        """The global batch, which is the same in every layout."""
        return self.global_batch_size or ranks * self.batch_size * self.accumulate_grad_batches

    def batches(self, ranks: int, data_parallel: int) -> int:
        """The batches that each data-parallel rank accumulates, or 0 if the global batch does not divide."""
        count, left_over = divmod(self.samples(ranks), data_parallel * self.batch_size)
        return 0 if left_over else count

    @property
    def autocasts(self) -> bool:
        return self.precision.endswith("-mixed")

    @property
    def compute_dtype(self) -> torch.dtype:
        return compute_dtype(self.precision)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def compute_dtype(precision: str) -> torch.dtype:
    return _DTYPES[precision.partition("-")[0]]


def weight_dtype(precision: str) -> torch.dtype | None:
    """What Lightning casts the model to, if it does."""
    return None if precision.endswith("-mixed") or precision == "32-true" else compute_dtype(precision)


def _split(name: str, text: str, example: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text)
    if match is None and re.search(r"\d,\d", text):
        raise PlanError(f"{name} {text!r} is ambiguous. Write decimals with a point, as in {example}.")
    value = float(re.sub("[,_ ]", "", match["number"])) if match else 0
    if match is None or not 1e-12 < value < 1e24:
        raise _invalid(name, text, example)
    return value, match["unit"]


def _invalid(name: str, text: str, example: str) -> PlanError:
    return PlanError(f"{name} {text!r} is not valid. Give a value above zero, such as {example}.")


def _scale(prefix: str, binary: str) -> int:
    return (1024 if binary else 1000) ** _PREFIXES[prefix.lower()]


def number(name: str, text: str) -> float:
    value, unit = _split(name, text, example := "25 or 0.5")
    if unit:
        raise _invalid(name, text, f"{example}, with no unit")
    return value


def whole_number(name: str, text: str) -> int:
    value, unit = _split(name, text, example := "8 or 4096")
    if unit or not value.is_integer() or re.search(r"\.\d{3}\s*$", text):  # 2.000 may mean thousands
        raise _invalid(name, text, f"{example}, in plain digits")
    return int(value)


def parameter_count(text: str) -> int:
    name, example = "The parameter count", "7B, 1.3e9 or 125,000,000"
    value, unit = _split(name, text, example)
    if unit.lower() not in _COUNTS:
        raise _invalid(name, text, example)
    count = round(value * _COUNTS[unit.lower()])
    if not 10**6 <= count <= 10**13:
        raise PlanError(f"{name} {text!r} means {count:,}. Give one from 1M to 10T, such as {example}.")
    return count


def memory_bytes(name: str, text: str) -> int:
    value, unit = _split(name, text, example := "80GB or 79.6GiB")
    if not unit:
        if 4096 < value < 1e9:  # such as the MiB that `nvidia-smi` prints
            raise PlanError(f"{name} {text!r} is ambiguous. Add its unit: MiB, GB or B.")
        return math.ceil(value if value >= 1e9 else value * 1e9)
    match = re.fullmatch(r"(?:([kmgtp])(i?))?(?:b|bytes?)?", unit.lower())
    if match is None:
        raise _invalid(name, text, example)
    return math.ceil(value * _scale(match[1] or "", match[2]))


def bytes_a_second(name: str, text: str) -> float:
    value, unit = _split(name, text, example := "100Gbit/s or 12.5GB/s")
    match = re.fullmatch(r"(?:([kmgt])(i?))?(bits?|bytes?|be|b|)(/s|/sec|ps|)", unit, re.IGNORECASE)
    if match is None:
        raise _invalid(name, text, example)
    prefix, binary, base, rate = match.groups("")
    # "b" and "B" tell bits from bytes only if the rest shows care for case. "gbps" is always bits.
    bits = base.lower() in ("bit", "bits", "be") or (base == "b" and (rate == "ps" or not prefix.islower()))
    in_bytes = base.lower().startswith("byte") or (base == "B" and rate.islower())
    if not (bits or in_bytes):
        amount = f"{value:g}{prefix.upper() or 'G'}"
        raise PlanError(
            f"{name} {text!r} is ambiguous. Write {amount}bit/s for bits or {amount}B/s for bytes."
        )
    return value * _scale(prefix, binary) / (8 if bits else 1)


def seconds(name: str, text: str) -> float:
    value, unit = _split(name, text, example := "1.5s or 500ms")
    if unit.lower() not in _SECONDS:
        raise _invalid(name, text, example)
    return value * _SECONDS[unit.lower()]


def show_count(value: float) -> str:
    return show_scaled(value, ["", "k", "M", "B", "T"])


def show_speed(value: float) -> str:
    return show_scaled(8 * value, [" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s"])


def show_seconds(value: float) -> str:
    return show_scaled(1000 * value, [" ms", " s"])


def first_line(error: BaseException) -> str:
    """The error's type and the first line of its message, with the next line if that ends in a colon."""
    line = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]
    return f"{type(error).__name__}: {line}".rstrip(".: ")
