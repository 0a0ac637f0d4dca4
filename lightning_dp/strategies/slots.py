"""A Trainer under `lightning-dp launch` must have the shape that was launched."""

import os

from lightning_dp.strategies._lightning import DDPStrategy


def check_slots(strategy: DDPStrategy) -> None:
    """Otherwise ranks would wait for peers that nobody starts, or two would take the same number."""
    if "LIGHTNING_DP_NUM_NODES" not in os.environ:
        return
    devices, nodes, size = (
        int(os.environ[name])
        for name in ("LOCAL_WORLD_SIZE", "LIGHTNING_DP_NUM_NODES", "LIGHTNING_DP_REPLICA_SIZE")
    )
    if (strategy.num_processes, strategy.num_nodes) != (devices, nodes):
        raise ValueError(
            f"The Trainer has `devices={strategy.num_processes}, num_nodes={strategy.num_nodes}`, but "
            f"`lightning-dp launch` was given `--replicas {devices // size} --replica-size {size} "
            f"--num-nodes {nodes}`. Change those, or use `Trainer(devices={devices}, num_nodes={nodes})`."
        )
    if size % (own := getattr(strategy, "replica_size", 1)):
        raise ValueError(
            f"The strategy has `replica_size={own}`, but `lightning-dp launch` restarts ranks in groups of "
            f"{size}. Give it `--replica-size {own}`."
        )
