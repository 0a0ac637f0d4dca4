"""`SyncBatchNorm`: a forward for CPU ranks, where torch's refuses to run, and negotiation of its collectives.

Without the negotiation, a rank that waits in a layer's collective could not take part in other ranks' ops,
and would wait for ever for a rank that skips the layer.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_dp._compat import all_gather_single
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.engine.interop.module_copies import hide_from_copies


def enable_cpu_sync_batchnorm(root: nn.Module, undo: ExitStack) -> None:
    for module in root.modules():
        if isinstance(module, nn.SyncBatchNorm) and type(module).forward is nn.SyncBatchNorm.forward:
            override_on(module, "forward", partial(_forward, module), undo)


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce."""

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
    other_dims = [0, *range(2, input.ndim)]
    channels = [1, -1, *[1] * (input.ndim - 2)]
    # Viewing them first puts their gradients after backward's all-reduce. Their hooks may negotiate.
    weight, bias = (None if param is None else param.view(channels) for param in (norm.weight, norm.bias))
    precise = input.double()  # the variance is a difference of large sums
    count = precise.new_full((input.shape[1],), input.numel() // input.shape[1])
    sums = torch.stack([precise.sum(other_dims), precise.square().sum(other_dims), count])
    total, squares, count = _SumOverRanks.apply(sums, norm.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    _update_running_stats(norm, mean.detach(), (variance * count / (count - 1)).detach())
    output = (precise - mean.view(channels)) * (variance + norm.eps).rsqrt().view(channels)
    if weight is not None:
        output = output * weight
    if bias is not None:
        output = output + bias
    return output.to(input.dtype)


def _update_running_stats(norm: nn.SyncBatchNorm, mean: Tensor, variance: Tensor) -> None:
    if not norm.track_running_stats or norm.num_batches_tracked is None:
        return
    norm.num_batches_tracked.add_(1)
    weight = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, batch in ((norm.running_mean, mean), (norm.running_var, variance)):
        if running is not None:
            running.lerp_(batch.to(running), weight)


def negotiate_sync_batchnorm(
    root: nn.Module, control: ControlPlane, device: torch.device, undo: ExitStack
) -> None:
    """Negotiate before each layer's collectives. A rank that skips a layer contributes zeros to them."""
    groups = (None, control.device_group)
    norms = [m for m in root.modules() if isinstance(m, nn.SyncBatchNorm) and m.process_group in groups]
    if not norms:
        return
    order = _BatchNormOrder(norms, control, device)
    control.register(Op.SYNC_BATCH_NORM, order.contribute_zeros, undo)
    for number, norm in enumerate(norms):
        hide_from_copies(norm)
        undo.enter_context(norm.register_forward_pre_hook(partial(_before_forward, order, number)))
        undo.enter_context(norm.register_forward_hook(partial(_after_forward, order, -1 - number)))


class _BatchNormOrder:
    """Runs the layers' collectives in one order on all ranks: forwards, then backwards in reverse."""

    def __init__(self, norms: list[nn.SyncBatchNorm], control: ControlPlane, device: torch.device) -> None:
        self._norms = [*norms, *reversed(norms)]
        self._control = control
        self._device = device

    @torch.compiler.disable
    def wait_for(self, position: int) -> None:
        position %= len(self._norms)
        control, held_reductions = self._control, self._control.held_reductions
        while True:
            ready = held_reductions.count_ready() if held_reductions else 0
            requests = control.negotiate(Op.SYNC_BATCH_NORM, position, ready)
            if _earliest_position(requests) == position:
                break
            self.contribute_zeros(requests)
        if held_reductions and control.is_from_all(
            [request for request in requests if request.subject == position]
        ):
            held_reductions.launch_ready(min(request.detail for request in requests))

    def contribute_zeros(self, requests: list[Request]) -> None:
        norm = self._norms[position := _earliest_position(requests)]
        channels, group = norm.num_features, norm.process_group
        if self._device.type == "cpu":  # matches the all-reduce in `_forward`
            dist.all_reduce(torch.zeros(3, channels, dtype=torch.float64, device="cpu"), group=group)
            return
        is_double = any(tensor.dtype == torch.float64 for tensor in (*norm.parameters(), *norm.buffers()))
        zeros = partial(torch.zeros, dtype=torch.float64 if is_double else torch.float32, device=self._device)
        if position < len(self._norms) // 2:  # a forward gathers means, inverse deviations and a count
            size = 2 * channels + 1
            everyone = zeros(self._control.world_size, size)
            if dist.get_backend(group) == "gloo":  # as torch's layer does
                dist.all_gather(list(everyone), zeros(size), group)
            else:
                all_gather_single(everyone.view(-1), zeros(size), group)
        else:
            dist.all_reduce(zeros(2 * channels), group=group)


def _earliest_position(requests: list[Request]) -> int:
    return min(request.subject for request in requests)


def _before_forward(order: _BatchNormOrder, position: int, norm: nn.Module, _: object) -> None:
    if norm.training:
        order.wait_for(position)


def _after_forward(
    order: _BatchNormOrder, position: int, norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> None:
    if norm.training and output.requires_grad and all(tensor.requires_grad for tensor in inputs):
        output.register_hook(lambda _: order.wait_for(position))
