"""How an optimizer's work may be divided between ranks."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_dp.engine.layout import Split
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam

DECLARED_SPLITS = {"elementwise": Split.EVEN, "per_tensor": Split.WHOLE_TENSORS}

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, OneBitAdam),
)
# By exact class: a subclass may do anything in its `step`.
KNOWN_SPLITS: dict[type, Split] = {
    **dict.fromkeys(_ELEMENTWISE, Split.EVEN),
    **dict.fromkeys((optim.Adafactor, optim.Muon, LARS, LAMB), Split.WHOLE_TENSORS),
}

_TRIAL_STEPS = 4


def choose_split(optimizer: Optimizer, declared: str) -> Split:
    """The finest split that gives the unsharded result. Raises if there is none."""
    if type(optimizer) in KNOWN_SPLITS:
        known = KNOWN_SPLITS[type(optimizer)]
        return Split.WHOLE_TENSORS if declared == "per_tensor" else known
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        raise ValueError(f"{name} couples all parameters, so ZeRO cannot shard it. Use `strategy='ldp_ddp'`.")
    if declared in DECLARED_SPLITS:
        return DECLARED_SPLITS[declared]
    try:
        if not hasattr(optimizer, "eval") and _steers_the_closure(optimizer):
            warnings.warn(
                f"{name} computes gradients in the middle of its `step`, so ZeRO keeps its parameters and "
                "state whole on every rank. To shard them, write the passes out in `training_step` around "
                "an ordinary optimizer.",
                stacklevel=1,
            )
            return Split.REPLICATED
        objection = _objection(optimizer)
    except Exception as error:
        objection = f"a trial step on a copy of it raised {type(error).__name__}: {error}"
    if objection:
        raise ValueError(
            f"ZeRO cannot shard {name}: {objection}. Use `strategy='ldp_ddp'`. If it does update each tensor "
            "on its own and keeps its state in `self.state`, say so with "
            "`ZeROStrategy(optimizer_sharding='per_tensor')`, or 'elementwise'."
        )
    return Split.WHOLE_TENSORS


def _steers_the_closure(optimizer: Optimizer) -> bool:
    """Whether it does anything but call the closure first, as SAM does. A sharded step calls it for it."""
    replica = _Replica(optimizer, _sample(optimizer))
    gradients = [torch.ones_like(param) for param in replica.params]
    before = [param.detach().clone() for param in replica.params]
    untouched: list[bool] = []
    replica.step(
        range(len(before)), gradients, lambda: untouched.append(all(map(torch.equal, replica.params, before)))
    )
    return len(untouched) > 1 or not all(untouched)


def _objection(optimizer: Optimizer) -> str | None:
    """Step a few parameters together, and again on two pretended ranks that trade them halfway."""
    if hasattr(optimizer, "eval"):
        return "its `eval()` rewrites weights outside the step, from state that only one rank would hold"
    sample = _sample(optimizer)
    together, *apart = (_Replica(optimizer, sample) for _ in range(3))
    positions = range(len(sample))
    with torch.random.fork_rng(devices=[]):
        for step in range(_TRIAL_STEPS):
            # Scales differ widely, so that a clip or a norm over all tensors shows.
            gradients = [torch.randn(p.shape, device="cpu") * 100.0 ** (i % 2) for i, p in enumerate(sample)]
            together.step(positions, gradients)
            if step == _TRIAL_STEPS // 2:
                apart[0].trade_with(apart[1])
            shift = step >= _TRIAL_STEPS // 2
            for rank, replica in enumerate(apart):
                replica.step(positions[rank ^ shift :: 2], gradients)
    for position in positions:
        if not _same(together.outcome(position), apart[position % 2 ^ 1].outcome(position)):
            return "in a trial, stepping tensors on different ranks gave another result than stepping all"
    return None


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """The two smallest trainable parameters of each dimension, in each group."""
    kinds = defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        for param in (param for param in group["params"] if not nn.parameter.is_lazy(param)):
            kinds[number, param.ndim].append(param)
    return [param for kind in kinds.values() for param in sorted(kind, key=Tensor.numel)[:2]]


class _Replica:
    """A copy of an optimizer that works on copies of a few parameters."""

    def __init__(self, original: Optimizer, sample: list[Tensor]) -> None:
        self.optimizer = object.__new__(type(original))
        self.params = [_twin(param) for param in sample]
        memo: dict[int, Any] = {id(param): param for param in parameters_of(original)}
        memo |= {id(param): twin for param, twin in zip(sample, self.params, strict=True)}
        memo[id(original)] = self.optimizer
        sampled_state = {param: original.state[param] for param in sample if param in original.state}
        memo[id(original.state)] = defaultdict(dict, copy.deepcopy(sampled_state, memo))
        for name, value in vars(original).items():
            if name not in (
                "step",
                "__getstate__",
                "_lightning_dp_stepper",
            ):  # these are bound to the original
                fresh = OrderedDict() if name.endswith("_hooks") else copy.deepcopy(value, memo)
                vars(self.optimizer)[name] = fresh
        self._members = [set(group["params"]) for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            if "lr" in group:  # a warm-up may have made it zero, which would hide everything
                group["lr"] = group.get("initial_lr") or group["lr"] or 1e-3

    def step(
        self, positions: range, gradients: list[Tensor], on_closure: Callable[[], None] = lambda: None
    ) -> None:
        """Step some of the parameters."""
        chosen = [self.params[position] for position in positions]
        for position, param in zip(positions, chosen, strict=True):
            param.grad = gradients[position].to(param, copy=True)
        for group, members in zip(self.optimizer.param_groups, self._members, strict=True):
            group["params"] = [param for param in chosen if param in members]

        def closure() -> Any:
            on_closure()
            return torch.tensor(1.0 + len(positions))  # each rank has its own loss

        self.optimizer.step(closure=closure)

    def trade_with(self, other: "_Replica") -> None:
        for ours, theirs in zip(self.params, other.params, strict=True):
            ours.data, theirs.data = theirs.data, ours.data
            state, other_state = self.optimizer.state, other.optimizer.state
            state[ours], other_state[theirs] = other_state[theirs], state[ours]

    def outcome(self, position: int) -> list[Any]:
        param = self.params[position]
        group = next(g for g, m in zip(self.optimizer.param_groups, self._members, strict=True) if param in m)
        settings = {key: value for key, value in group.items() if isinstance(value, float)}
        return tree_leaves([param.data, self.optimizer.state[param], settings])


def _twin(param: Tensor) -> Tensor:
    twin = nn.Parameter(param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True))
    vars(twin).update(vars(param))
    return twin


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor):
            return torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
        return not isinstance(one, int | float) or one == other

    return len(ours) == len(theirs) and all(map(same, ours, theirs))
