"""How a model is sharded, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class MeshShape(NamedTuple):
    """Ranks in one tensor-parallel group are neighbours, and so are those that share one replica."""

    replicate: int
    shard: int
    tensor: int


@dataclass(frozen=True)
class Settings:
    mesh: MeshShape
    device: torch.device
    precision: str
    reshard_after_forward: bool
    cpu_offload: bool
    float8: bool

    @property
    def low_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype that weights are gathered in, if any. The shards stay fp32."""
        return {"bf16": torch.bfloat16, "16": torch.float16}.get(self.precision.partition("-")[0])

    @property
    def autocasts(self) -> bool:
        return self.precision.endswith("-mixed")


def choose_mesh(
    sharding_strategy: str, requested: tuple[int, int] | None, tensor: int, nodes: int, ranks_per_node: int
) -> MeshShape:
    world_size = nodes * ranks_per_node
    data_parallel, remainder = divmod(world_size, tensor)
    if remainder:
        raise ValueError(f"`tensor_parallel_size={tensor}` must divide the number of ranks, {world_size}.")
    if requested is not None:
        if requested[0] * requested[1] != data_parallel:
            raise ValueError(
                f"`device_mesh={requested}` must multiply to the number of data-parallel ranks, "
                f"{data_parallel}."
            )
        return MeshShape(*requested, tensor)
    if sharding_strategy == "NO_SHARD":
        return MeshShape(data_parallel, 1, tensor)
    if "HYBRID" not in sharding_strategy:
        return MeshShape(1, data_parallel, tensor)
    if ranks_per_node % tensor:
        raise ValueError(
            f"`tensor_parallel_size={tensor}` does not divide a node's {ranks_per_node} ranks, so "
            f"{sharding_strategy} cannot shard within nodes. Give `device_mesh=(replicas, shards)`."
        )
    return MeshShape(nodes, ranks_per_node // tensor, tensor)
