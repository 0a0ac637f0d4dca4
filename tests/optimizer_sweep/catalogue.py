"""Every optimizer of `torch.optim` and `pytorch_optimizer`, with its default settings where it has them."""

import inspect
from functools import partial

import pytorch_optimizer
import torch

_NEEDED = {"lr": 0.01, "num_iterations": 16, "num_data": 64}


def optimizers():
    """By name, a function of the parameters."""
    kinds = {f"torch.{name}": getattr(torch.optim, name) for name in torch.optim.__all__}
    kinds |= {
        kind.__name__: kind
        for kind in map(pytorch_optimizer.load_optimizer, pytorch_optimizer.get_supported_optimizers())
    }
    return {
        name: partial(_build, kind)
        for name, kind in sorted(kinds.items())
        if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)
        if kind is not torch.optim.Optimizer
        and name.startswith("torch.") == kind.__module__.startswith("torch.")
    }


def _build(kind, params):
    accepted = inspect.signature(kind).parameters
    needed = {
        k: v for k, v in _NEEDED.items() if k in accepted and accepted[k].default in (accepted[k].empty, None)
    }
    if kind is torch.optim.Muon:
        params = [param for param in params if param.ndim == 2]
    elif not kind.__module__.startswith("torch.") and "use_muon" in inspect.getsource(kind):
        params = [{"params": [p for p in params if p.ndim == n], "use_muon": n == 2} for n in (2, 1)]
    return kind(params, **needed)
