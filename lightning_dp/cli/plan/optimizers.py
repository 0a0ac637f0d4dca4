"""The optimizers of a plan. Their state is measured by stepping them on a tiny tensor."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_dp.cli.plan.quantities import PlanError, first_line
from lightning_dp.cli.plan.sources import Source, has_own_hook, imported
from lightning_dp.engine.layout import Split
from lightning_dp.engine.optimizer_rules import KNOWN_SPLITS, judge
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam

NAMED: dict[str, Callable[..., Any]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": optim.SGD,
    "sgd-momentum": partial(optim.SGD, momentum=0.9),
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
    "muon": optim.Muon,
    "lamb": LAMB,
    "lars": LARS,
}
_SIDES = (3, 5, 7, 11, 13, 17)  # primes, so the size of a state tensor tells which dimensions it spans


@dataclass(frozen=True)
class Optimizers:
    members: list[Optimizer]
    description: str
    state: dict[int, float]
    """By parameter id, the bytes of state for each element, when it is stepped in fp32."""
    sharding: str | None
    """`optimizer_sharding` for the engine's rules, or None if ZeRO could not shard its state."""

    @property
    def compresses(self) -> bool:
        return any(isinstance(optimizer, OneBitAdam) for optimizer in self.members)


def choose_optimizers(model: nn.Module, name: str | None, source: Source, notes: list[str]) -> Optimizers:
    try:
        if name is None and (factory := source.optimizer()) is not None:
            return _measured([factory(model.parameters())], " from the config")
    except Exception as error:
        raise PlanError(
            f"The config's `optimizer` cannot be built ({first_line(error)}). Name one with --optimizer."
        ) from error
    if name is None and has_own_hook(model, "configure_optimizers"):
        try:
            leaves = tree_leaves(model.configure_optimizers())  # type: ignore[operator]
            if own := [leaf for leaf in leaves if isinstance(leaf, Optimizer)]:
                return _measured(own, " from configure_optimizers")
        except Exception as error:
            notes.append(
                f"configure_optimizers cannot be tried here ({first_line(error)}), so AdamW is assumed. "
                "--optimizer names another."
            )
    try:
        return _measured(_named(model, name or "adamw"), "")
    except Exception as error:
        raise PlanError(
            f"--optimizer {name!r} is not valid ({first_line(error)}). Give a class's import path, or one "
            f"of: {', '.join(NAMED)}."
        ) from error


def _named(model: nn.Module, name: str) -> list[Optimizer]:
    factory = NAMED.get(name.lower().replace("_", "-")) or imported(name)
    params = [param for param in model.parameters() if param.requires_grad]
    if factory is not optim.Muon:
        return [factory(params, lr=1e-3)]
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [param for param in params if param.ndim == 2 and id(param) not in tables]
    rest = [param for param in params if param.ndim != 2 or id(param) in tables]
    return [optim.Muon(matrices), *([optim.AdamW(rest)] if rest else [])]


def _measured(members: list[Optimizer], origin: str) -> Optimizers:
    state: dict[int, float] = {}
    splits = set()
    for optimizer in members:
        for group in optimizer.param_groups:
            probe = cache(partial(_probe, optimizer, group))
            for param in (param for param in group["params"] if param.requires_grad and param.numel()):
                tensors, split = probe(param.ndim)
                nbytes = sum(tensor.itemsize * _scaled_up(tensor, param) for tensor in tensors)
                state[id(param)] = state.get(id(param), 0) + nbytes / param.numel()
                splits.add(split)
    known = all(type(optimizer) in KNOWN_SPLITS for optimizer in members)
    sharding = "auto" if known else "elementwise" if splits == {Split.EVEN} else "per_tensor"
    names = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in members))
    return Optimizers(members, names + origin, state, None if Split.REPLICATED in splits else sharding)


def _probe(original: Optimizer, group: dict[str, Any], ndim: int) -> tuple[list[Tensor], Split]:
    param = nn.Parameter(torch.ones(_SIDES[:ndim]))
    param.grad = torch.ones_like(param)
    accepted = inspect.signature(type(original)).parameters.keys() - {"params", "fused", "capturable"}
    optimizer = type(original)([param], **{key: value for key, value in group.items() if key in accepted})
    optimizer.step(lambda: torch.ones(()))  # type: ignore[arg-type, return-value]
    tensors = [leaf for leaf in tree_leaves(optimizer.state[param]) if isinstance(leaf, Tensor) and leaf.ndim]
    if isinstance(optimizer, OneBitAdam):
        return tensors, Split.REPLICATED
    return tensors, judge(optimizer).split


def _scaled_up(tensor: Tensor, param: Tensor) -> int:
    """How many elements a tensor of the probe's state has for `param`."""
    numel = tensor.numel()
    spanned = [(side, size) for side, size in zip(_SIDES, param.shape, strict=False) if numel % side == 0]
    return numel // math.prod(side for side, _ in spanned) * math.prod(size for _, size in spanned)
