"""torch's compressing communication hooks, which Lightning registers only on GPUs."""

from typing import Any, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future

from benchmarks.lightning_loop import PlainModule
from lightning_dp.compression import PowerSGD


class Bf16HookModule(PlainModule):
    def on_train_start(self) -> None:
        # DDP takes a hook of that name only on NCCL, although Gloo sums bf16 too.
        def hook(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:
            return bf16_compress_hook(group, bucket)

        cast(Any, self.trainer.strategy.model).register_comm_hook(None, hook)


class PowerSGDHookModule(PlainModule):
    """Like our codec, it has error feedback and a warm start, and sends whole what it would not halve."""

    def on_train_start(self) -> None:
        in_flight: list[Future[Tensor]] = []

        # The hook starts collectives from callbacks that block Gloo's threads, so two buckets in flight
        # hang or mismatch. One at a time still overlaps with backward.
        def hook(state: PowerSGDState, bucket: dist.GradBucket) -> Future[Tensor]:
            if in_flight:
                in_flight.pop().wait()
            in_flight.append(powerSGD_hook(state, bucket))
            return in_flight[0]

        # It compresses from the earliest step that torch allows, which is within the warm-up.
        state = PowerSGDState(None, matrix_approximation_rank=PowerSGD().rank, start_powerSGD_iter=2)
        cast(Any, self.trainer.strategy.model).register_comm_hook(state, hook)
