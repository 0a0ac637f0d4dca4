"""The hardware and the training job that a plan is for."""

from dataclasses import dataclass

import torch

USABLE_MEMORY = 0.9
"""The rest of a device is left to the runtime and to fragmentation."""
HOST_LINK = 25e9
"""Bytes a second between a GPU and its host: PCIe 4.0 x16."""
HOST_BANDWIDTH = 20e9
"""Bytes a second at which a rank's share of the CPUs streams through offloaded state."""
CPU_SOCKET_SPEED = 1e9
"""Bytes a second that a core exchanges over TCP, and cannot train meanwhile."""
GPU_CODEC_SPEED = 40e9
"""Values a second that a GPU encodes and decodes: some 50 bytes of memory traffic each, at 2 TB/s."""

PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true", "64-true")
_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


@dataclass(frozen=True)
class Cluster:
    ranks: int
    ranks_per_node: int
    device_memory: int
    host_memory: int
    """Of a node."""
    link_speed: float
    """Bytes a second, each way: out of a node or, with no `node_link_speed`, out of each rank."""
    node_link_speed: float | None
    accelerator: str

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

    def speed_among(self, ranks: int) -> float:
        """At which each of so many neighbouring ranks sends in a collective."""
        if self.node_link_speed is None:
            return self.link_speed
        if ranks <= self.ranks_per_node:
            return self.node_link_speed
        # NCCL's ring leaves a node once. On CPUs, every rank sends to every other.
        leaving = self.ranks_per_node * (ranks - self.ranks_per_node) / (ranks - 1)
        return min(self.node_link_speed, self.link_speed / (leaving if self.accelerator == "cpu" else 1))

    @property
    def speed_between_replicas(self) -> float:
        """All ranks of a node send at once, each to its counterparts."""
        return self.link_speed / self.replica_size if self.has_two_links else self.speed_among(self.ranks)


@dataclass(frozen=True)
class Job:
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

    @property
    def autocasts(self) -> bool:
        return self.precision.endswith("-mixed")

    @property
    def compute_dtype(self) -> torch.dtype:
        return compute_dtype(self.precision)


def compute_dtype(precision: str) -> torch.dtype:
    return _DTYPES[precision.partition("-")[0]]


def weight_dtype(precision: str) -> torch.dtype | None:
    """What Lightning casts the model to, if it does."""
    return None if precision.endswith("-mixed") or precision == "32-true" else compute_dtype(precision)
