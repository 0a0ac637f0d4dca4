"""Meet before the collectives that SyncBatchNorm and torchmetrics make on their own.

A rank that waited inside one of them could not serve the gathers of a rank that is still on its way.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric


def meet_before_layer_collectives(root: nn.Module, meet: Callable[[], object], undo: ExitStack) -> None:
    def before_forward(norm: nn.SyncBatchNorm, _: object) -> None:
        if norm.training:
            meet()

    def after_forward(norm: nn.SyncBatchNorm, _: object, output: Tensor) -> None:
        if norm.training and output.requires_grad:
            output.register_hook(before_backward)

    def before_backward(_: Tensor) -> None:
        meet()

    for module in root.modules():
        if isinstance(module, nn.SyncBatchNorm) and module.process_group is None:
            undo.enter_context(module.register_forward_pre_hook(before_forward))
            undo.enter_context(module.register_forward_hook(after_forward))

    sync = Metric._sync_dist

    def meet_and_sync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        if (kwargs.get("process_group") or metric.process_group) is None:
            meet()
        sync(metric, *args, **kwargs)

    # On the class, since metrics are also made in mid-run and kept outside the model.
    Metric._sync_dist = meet_and_sync  # type: ignore[assignment]
    undo.callback(setattr, Metric, "_sync_dist", sync)
