"""Lightning's own parallel strategies, on CPU ranks."""

import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.training import make_strategy

TENSOR_PARALLEL = {
    "tensor_parallel_size": 2,
    "tensor_parallel_plan": {"blocks.*.0": "colwise", "blocks.*.2": "rowwise"},
}


class FlatFSDP(FSDPStrategy):
    """Lightning refuses its own class on the CPU, where torch's first FSDP does run."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class ShardsItself:
    """Under `ModelParallelStrategy`, a `Case` splits its blocks and shards the rest."""

    def configure_model(self):
        if (mesh := self.device_mesh) is None:
            return
        for block in self.blocks:
            if mesh["tensor_parallel"].size() > 1:
                plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
                parallelize_module(block, mesh["tensor_parallel"], plan)
            fully_shard(block, mesh=mesh["data_parallel"])
        fully_shard(self.head, mesh=mesh["data_parallel"])

    def over_ranks(self, loss, batch):
        """Ranks of one tensor-parallel group read the same data."""
        sampler = self.trainer.distributed_sampler_kwargs
        return super().over_ranks(loss, batch) if sampler is None else loss(batch, sampler["rank"])


def any_strategy(name, **settings):
    """Lightning's, by the names below, or one of ours."""
    stock = {
        None: lambda: "auto",
        "ddp": lambda: DDPStrategy(**settings),
        "flat_fsdp": lambda: FlatFSDP(**settings),
        "model_parallel": lambda: ModelParallelStrategy(
            **{"data_parallel_size": 2, "tensor_parallel_size": 1, **settings}
        ),
    }
    return stock[name]() if name in stock else make_strategy(name, **settings)
