"""How an optimizer's work may be divided between ranks. One that has not shown that it can be, is not."""

import warnings
from typing import NamedTuple

from torch import nn, optim
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.layout import Split
from lightning_dp.engine.optimizer_trial import Finding, overrides, run_trial
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam

DECLARED_SPLITS = {"elementwise": Split.EVEN, "per_tensor": Split.WHOLE_TENSORS, "none": Split.REPLICATED}

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, OneBitAdam),
)
# By exact class: a subclass may do anything in its `step`.
KNOWN_SPLITS: dict[type, Split] = {
    **dict.fromkeys(_ELEMENTWISE, Split.EVEN),
    **dict.fromkeys((optim.Adafactor, optim.Muon, LARS, LAMB), Split.WHOLE_TENSORS),
}


class Verdict(NamedTuple):
    split: Split
    reason: str = ""
    """Why it cannot be divided."""
    is_repeatable: bool = False
    needs_memory: bool = False
    """Whether it reaches a parameter's memory past torch's operators."""


def is_known(optimizer: Optimizer) -> bool:
    return type(optimizer) in KNOWN_SPLITS and not _has_replaced_step(optimizer)


def _has_replaced_step(optimizer: Optimizer) -> bool:
    """On the object, by anyone but us and torch, whose schedulers wrap it."""
    step = vars(optimizer).get("step")
    while step is not None and (function := getattr(step, "__func__", step)) is not type(optimizer).step:
        if (
            not getattr(function, "__globals__", {})
            .get("__name__", "")
            .startswith(("torch.", "lightning_dp."))
        ):
            return True
        step = getattr(function, "__wrapped__", None)
    return False


def has_own_format(optimizer: Optimizer) -> bool:
    """Whether only the optimizer itself knows what its state dict means."""
    return overrides(optimizer, "state_dict") or overrides(optimizer, "load_state_dict")


def judge(optimizer: Optimizer, declared: str = "auto") -> Verdict:
    """The finest split that gives the unsharded result. A declared one counts where the trial cannot tell."""
    if declared == "none":
        return Verdict(Split.REPLICATED)
    if is_known(optimizer):
        return Verdict(Split.WHOLE_TENSORS if declared == "per_tensor" else KNOWN_SPLITS[type(optimizer)])
    finding = _by_inspection(optimizer, declared) or run_trial(optimizer)
    if finding.objection and (finding.is_certain or declared == "auto"):
        return Verdict(Split.REPLICATED, finding.objection)
    split = DECLARED_SPLITS.get(declared, Split.WHOLE_TENSORS)
    return Verdict(split, is_repeatable=not finding.objection, needs_memory=finding.needs_memory)


def judge_together(optimizer: Optimizer, declared: str, control: ControlPlane) -> Verdict:
    """`judge` on all ranks, after a meeting, with a warning if the optimizer must stay whole."""
    verdict = judge(optimizer, declared)
    if not is_known(optimizer) and (rank := control.first_rank(bool(verdict.reason))) is not None:
        verdict = Verdict(Split.REPLICATED, control.share(verdict.reason, rank))
        warn_of_whole_state(optimizer, verdict.reason, control)
    return verdict


def warn_of_whole_state(optimizer: Optimizer, reason: str, control: ControlPlane) -> None:
    params = (param for param in parameters_of(optimizer) if not nn.parameter.is_lazy(param))
    mib = sum(param.numel() * param.dtype.itemsize for param in params) / 2**20
    warnings.warn(
        f"{type(optimizer).__name__} steps unsharded, since {reason}. Every rank needs memory for all its "
        f"parameters ({mib:.3g} MiB), their gradients and its whole state, in place of "
        f"1/{control.world_size} of what this strategy shards.",
        stacklevel=1,
    )


def _by_inspection(optimizer: Optimizer, declared: str) -> Finding | None:
    attributes = (leaf for value in vars(optimizer).values() for leaf in tree_leaves(value))
    if isinstance(optimizer, optim.LBFGS):
        return Finding("it couples all parameters")
    if any(isinstance(attribute, Optimizer) for attribute in attributes) or "state" not in vars(optimizer):
        return Finding("it wraps other optimizers")
    if _has_replaced_step(optimizer):
        return Finding("your code has replaced its `step`, which a trial cannot copy", is_certain=False)
    if hasattr(optimizer, "eval"):
        return Finding("its `eval()` rewrites weights from its state, outside the step")
    if overrides(optimizer, "state_dict") and declared == "auto":
        return Finding("it saves its state in a way of its own", is_certain=False)
    return None
