"""Meet before the collectives that SyncBatchNorm and torchmetrics make on their own.

A rank that waited inside one could serve nobody, and would wait for ever for a rank that skips the layer.
"""

import zlib
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_dp.comm.compat import all_gather_single
from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.engine.copies import hide_from_copies
from lightning_dp.strategies.lockstep.list_states import Gather, even_out_lists
from lightning_dp.strategies.lockstep.services import offer


def meet_before_metrics_sync(control: ControlPlane, undo: ExitStack) -> None:
    sync = Metric._sync_dist

    def meet_and_sync(
        metric: Metric, dist_sync_fn: Gather = gather_all_tensors, process_group: Any = None
    ) -> None:
        if (process_group or metric.process_group) is None:
            control.meet(Intent.COMPUTE_METRIC, zlib.crc32(type(metric).__name__.encode()))
            dist_sync_fn = even_out_lists(metric, control, dist_sync_fn)
        sync(metric, dist_sync_fn, process_group)

    # On the class, since metrics are also made in mid-run and kept outside the model.
    Metric._sync_dist = meet_and_sync  # type: ignore[assignment]
    undo.callback(setattr, Metric, "_sync_dist", sync)


def serve_sync_batchnorm(
    root: nn.Module, control: ControlPlane, device: torch.device, undo: ExitStack
) -> None:
    groups = (None, control.device_group)
    norms = [m for m in root.modules() if isinstance(m, nn.SyncBatchNorm) and m.process_group in groups]
    if not norms:
        return
    turns = _Turns(norms, control, device)
    offer(control, Intent.SYNC_BATCH_NORM, turns.add_nothing, undo)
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
            requests = control.meet(Intent.SYNC_BATCH_NORM, turn, backlog.count_ready() if backlog else 0)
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
