"""Refuse to export a sharded model. torch would record our gathers, or fail with an internal error."""

from typing import NoReturn

import torch
from torch import nn

BEFORE_SCRIPTING = "__prepare_scriptable__"


def refuse_scripting(module: nn.Module) -> None:
    vars(module)[BEFORE_SCRIPTING] = _refuse


def refuse_if_exporting() -> None:
    # In torch 2.11, `torch.compile` replaces a call of `is_exporting()` with True.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        _refuse()


def _refuse() -> NoReturn:
    raise RuntimeError(
        "This model is sharded, and TorchScript, ONNX and `torch.export` need whole weights. Export it "
        "inside `with trainer.strategy.full_parameters():`, entered on all ranks, or give the strategy "
        "`unshard_after_run=True`."
    )
