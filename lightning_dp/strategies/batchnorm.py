"""SyncBatchNorm for CPU ranks, where torch's own refuses to run."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_dp.strategies.patches import override_on


def enable_cpu_sync_batchnorm(root: nn.Module, undo: ExitStack) -> None:
    for module in root.modules():
        if isinstance(module, nn.SyncBatchNorm) and type(module).forward is nn.SyncBatchNorm.forward:
            override_on(module, "forward", partial(_forward, module), undo)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None


@torch.compiler.disable
def _forward(norm: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if not norm.training or not dist.is_initialized() or dist.get_world_size(norm.process_group) == 1:
        return nn.SyncBatchNorm.forward(norm, input)
    norm._check_input_dim(input)
    others = [0, *range(2, input.ndim)]
    channels = [1, -1, *[1] * (input.ndim - 2)]
    # First, so that these gradients arrive after backward's sum: one of them may start a meeting.
    weight, bias = (None if param is None else param.view(channels) for param in (norm.weight, norm.bias))
    precise = input.double()  # the variance is a difference of large sums
    count = precise.new_full((input.shape[1],), input.numel() // input.shape[1])
    sums = torch.stack([precise.sum(others), precise.square().sum(others), count])
    total, squares, count = _SumOverRanks.apply(sums, norm.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    _track(norm, mean.detach(), (variance * count / (count - 1)).detach())
    output = (precise - mean.view(channels)) * (variance + norm.eps).rsqrt().view(channels)
    if weight is not None:
        output = output * weight
    if bias is not None:
        output = output + bias
    return output.to(input.dtype)


def _track(norm: nn.SyncBatchNorm, mean: Tensor, variance: Tensor) -> None:
    if not norm.track_running_stats or norm.num_batches_tracked is None:
        return
    norm.num_batches_tracked.add_(1)
    weight = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, batch in ((norm.running_mean, mean), (norm.running_var, variance)):
        if running is not None:
            running.lerp_(batch.to(running), weight)
