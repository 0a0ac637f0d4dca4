"""SyncBatchNorm for CPU ranks, where torch's own refuses to run.

Meet before the collectives that SyncBatchNorm and torchmetrics make on their own.

A rank that waited inside one could serve nobody, and would wait for ever for a rank that skips the layer.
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


def serve_sync_batchnorm(
    root: nn.Module, control: ControlPlane, device: torch.device, undo: ExitStack
) -> None:
    groups = (None, control.device_group)
    norms = [m for m in root.modules() if isinstance(m, nn.SyncBatchNorm) and m.process_group in groups]
    if not norms:
        return
    turns = _Turns(norms, control, device)
    control.register(Op.SYNC_BATCH_NORM, turns.add_nothing, undo)
    for number, norm in enumerate(norms):
        hide_from_copies(norm)
        undo.enter_context(norm.register_forward_pre_hook(partial(_before_forward, turns, number)))
        undo.enter_context(norm.register_forward_hook(partial(_after_forward, turns, -1 - number)))


class _Turns:
    """The layers' forwards in order, then their backwards in reverse. A rank with no batch adds zeros."""

    def __init__(self, norms: list[nn.SyncBatchNorm], control: ControlPlane, device: torch.device) -> None:
        self._norms = [*norms, *reversed(norms)]
        self._control = control
        self._device = device

    @torch.compiler.disable
    def wait_for(self, turn: int) -> None:
        turn %= len(self._norms)
        control, backlog = self._control, self._control.backlog
        while True:
            requests = control.negotiate(Op.SYNC_BATCH_NORM, turn, backlog.count_ready() if backlog else 0)
            if _first(requests) == turn:
                break
            self.add_nothing(requests)
        if backlog and control.is_from_all([request for request in requests if request.subject == turn]):
            backlog.launch_ready(min(request.detail for request in requests))

    def add_nothing(self, requests: list[Request]) -> None:
        norm = self._norms[turn := _first(requests)]
        channels, group = norm.num_features, norm.process_group
        if self._device.type == "cpu":  # see `batchnorm.py`
            dist.all_reduce(torch.zeros(3, channels, dtype=torch.float64, device="cpu"), group=group)
            return
        is_double = any(tensor.dtype == torch.float64 for tensor in (*norm.parameters(), *norm.buffers()))
        zeros = partial(torch.zeros, dtype=torch.float64 if is_double else torch.float32, device=self._device)
        if turn < len(self._norms) // 2:  # means, inverse deviations and a count
            size = 2 * channels + 1
            everyone = zeros(self._control.world_size, size)
            if dist.get_backend(group) == "gloo":  # as torch's layer does
                dist.all_gather(list(everyone), zeros(size), group)
            else:
                all_gather_single(everyone.view(-1), zeros(size), group)
        else:
            dist.all_reduce(zeros(2 * channels), group=group)


def _first(requests: list[Request]) -> int:
    return min(request.subject for request in requests)


def _before_forward(turns: _Turns, turn: int, norm: nn.Module, _: object) -> None:
    if norm.training:
        turns.wait_for(turn)


def _after_forward(
    turns: _Turns, turn: int, norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> None:
    if norm.training and output.requires_grad and all(tensor.requires_grad for tensor in inputs):
        output.register_hook(lambda _: turns.wait_for(turn))
