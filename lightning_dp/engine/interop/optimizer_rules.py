"""Copies of an optimizer that step copies of a few parameters, to see what it does at no risk.

Find out whether an unknown optimizer treats each tensor alone: by a trial, and then in every step.

How an optimizer's work may be divided between ranks. One that has not shown that it can be, is not.
"""

import copy
import inspect
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from operator import methodcaller
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import is_plain, leaves
from lightning_dp.engine.layout import Split
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam

BOUND_FIELDS = ("step", "__getstate__", "_lightning_dp_stepper", "_lightning_dp_rates")
"""The attributes that schedulers and we put on an optimizer, and that belong to that one object."""


class OptimizerCopy:
    def __init__(self, original: Optimizer, values: Mapping[Tensor, Tensor]) -> None:
        """`values` has what each copied parameter starts with, by the original."""
        self.optimizer = object.__new__(type(original))
        self.params = [_twin(param, start) for param, start in values.items()]
        # Should it keep a list of its own, the parameters that are not copied are empty there.
        memo: dict[int, Any] = dict.fromkeys(map(id, parameters_of(original)), nn.Parameter(torch.empty(0)))
        memo |= {id(param): twin for param, twin in zip(values, self.params, strict=True)}
        memo[id(original)] = self.optimizer
        state = {param: original.state[param] for param in values if param in original.state}
        memo[id(original.state)] = defaultdict(dict, copy.deepcopy(state, memo))
        for name, value in vars(original).items():
            if name not in BOUND_FIELDS:
                fresh = OrderedDict() if name.endswith("_hooks") else copy.deepcopy(value, memo)
                vars(self.optimizer)[name] = fresh
        self._members = [set(group["params"]) for group in self.optimizer.param_groups]

    def step(self, chosen: Sequence[Tensor], call: Callable[[Optimizer], object]) -> None:
        """Have `call` step some of `params`."""
        for group, members in zip(self.optimizer.param_groups, self._members, strict=True):
            group["params"] = [param for param in chosen if param in members]
        call(self.optimizer)

    def group_of(self, param: Tensor) -> dict[str, Any]:
        return next(g for g, m in zip(self.optimizer.param_groups, self._members, strict=True) if param in m)


@contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[list[bool]]:
    """Afterwards the list tells whether random numbers were drawn. The generators are as before."""
    module = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None

    def capture() -> list[Any]:
        on_device = module.get_rng_state(device) if module else torch.zeros(0, device="cpu")
        return [torch.get_rng_state(), on_device, random.getstate(), np.random.get_state()]

    before, drew = capture(), list[bool]()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield drew
    finally:
        after = capture()
        drew += [not all(map(torch.equal, before[:2], after[:2])), before[2] != after[2]]
        drew.append(before[3][2] != after[3][2] or not np.array_equal(before[3][1], after[3][1]))
        torch.set_rng_state(before[0])
        if module:
            module.set_rng_state(before[1], device)
        random.setstate(before[2])
        np.random.set_state(before[3])


def _twin(param: Tensor, start: Tensor) -> Tensor:
    twin = nn.Parameter(start.detach().clone())
    vars(twin).update({name: v for name, v in vars(param).items() if not name.startswith(_NOT_THE_USERS)})
    return twin


_NOT_THE_USERS = ("_lightning_dp", "_spread", "_is_param")


_FEWEST_STEPS, _MOST_STEPS, _ELEMENTS_STEPPED = 4, 64, 2**24
# A larger tensor's step is repeated only now and then. The interval is prime, to meet any period.
_SMALL_NUMEL, _INTERVAL = 2**16, 17
RAW_ACCESS = ("data_ptr", "untyped_storage", "numpy", "__array__", "__dlpack__")


class Finding(NamedTuple):
    objection: str = ""
    is_certain: bool = True
    needs_memory: bool = False


class _Objection(Exception):
    pass


def overrides(optimizer: Optimizer, method: str) -> bool:
    return getattr(type(optimizer), method, None) is not getattr(Optimizer, method)


def run_trial(optimizer: Optimizer) -> Finding:
    """Step a few parameters together, and again on two pretended ranks that trade them halfway."""
    sample = _sample(optimizer)
    device = sample[0].device if sample and not sample[0].is_meta else torch.device("cpu")
    objection, memory = "", _MemoryWatch()
    try:
        with leaving_no_trace(device) as drew, torch.inference_mode(False):
            _compare(optimizer, sample, device, memory)
    except _Objection as error:
        objection = str(error)
    except Exception as error:
        return Finding(
            f"a trial step on a copy of it raised {type(error).__name__}: {error}", is_certain=False
        )
    if any(drew):
        return Finding("it draws random numbers, so a trial cannot tell whether it couples tensors", False)
    return Finding(objection, needs_memory=memory.is_reached)


def _compare(
    optimizer: Optimizer, sample: list[Tensor], device: torch.device, memory: "_MemoryWatch"
) -> None:
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").to(device)

    starts = {param: noise(param) for param in sample}
    together, *apart = (OptimizerCopy(optimizer, starts) for _ in range(3))
    for group in (group for each in (together, *apart) for group in each.optimizer.param_groups):
        if "lr" in group:  # a warm-up may have made it zero, which would hide everything
            group["lr"] = group.get("initial_lr") or group["lr"] or 1e-3
    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _ELEMENTS_STEPPED // max(1, sum(map(Tensor.numel, sample)))))
    positions = range(len(sample))
    for step in range(steps):
        # They share a direction, as real ones do. Scales differ, so that a norm over all tensors shows.
        gradients = [(start + noise(start)) * 100.0 ** (i % 2) for i, start in enumerate(starts.values())]
        with memory if step < _FEWEST_STEPS else nullcontext():
            _step(together, positions, gradients)
        if step == steps // 2:
            _trade(*apart)
        for rank, each in enumerate(apart):
            _step(each, positions[rank ^ (step >= steps // 2) :: 2], gradients)
    for position in positions:
        if not _same(_outcome(together, position), _outcome(apart[position % 2 ^ 1], position)):
            raise _Objection("its update of one tensor depends on others, or on state outside `self.state`")
    if overrides(optimizer, "load_state_dict"):
        _compare_resumes(together, [OptimizerCopy(optimizer, starts) for _ in range(3)], gradients)


def _compare_resumes(saver: OptimizerCopy, fresh: list[OptimizerCopy], gradients: list[Tensor]) -> None:
    """Its own `load_state_dict` must do for one rank's tensors what it does for them among all."""
    saved, positions = saver.optimizer.state_dict(), range(len(saver.params))
    keys = (key for group in saved["param_groups"] for key in group["params"])
    key_of = dict(zip(parameters_of(saver.optimizer), keys, strict=True))
    for each, own in zip(fresh, (positions, positions[::2], positions[1::2]), strict=True):
        state = {key: saved["state"].get(key, {}) for key in (key_of[saver.params[p]] for p in own)}
        packed = copy.deepcopy({**saved, "state": {key: values for key, values in state.items() if values}})
        each.step(each.params, methodcaller("load_state_dict", packed))
        _step(each, own, gradients)
    if not all(_same(_outcome(fresh[0], p), _outcome(fresh[1 + p % 2], p)) for p in positions):
        raise _Objection("its `load_state_dict` needs the state of all parameters")


def _step(each: OptimizerCopy, positions: range, gradients: list[Tensor]) -> None:
    for param, gradient in zip(each.params, gradients, strict=True):
        param.grad = gradient.clone()
    before, untouched = [param.detach().clone() for param in each.params], list[bool]()

    def closure() -> Any:
        untouched.append(_same(each.params, before))
        return torch.tensor(1.0)

    takes_closure = _takes_closure(each.optimizer)
    each.step(
        [each.params[p] for p in positions], lambda o: o.step(closure=closure) if takes_closure else o.step()
    )
    if len(untouched) > 1 or not all(untouched):
        raise _Objection("it moves the weights before it computes gradients, in the middle of its `step`")
    if not all(_same([each.params[p]], [before[p]]) for p in range(len(before)) if p not in positions):
        raise _Objection("it keeps a list of parameters outside `param_groups`")
    for key, state in each.optimizer.state.items():
        is_sendable = all(is_plain(leaf) or isinstance(leaf, Tensor) for _, leaf in leaves(state))
        if not (isinstance(key, Tensor) and is_sendable):
            raise _Objection("its state holds more than each parameter's tensors and numbers")


def _takes_closure(optimizer: Optimizer) -> bool:
    parameters = inspect.signature(optimizer.step).parameters
    return "closure" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _trade(one: OptimizerCopy, other: OptimizerCopy) -> None:
    for ours, theirs in zip(one.params, other.params, strict=True):
        ours.data, theirs.data = theirs.data, ours.data
        state, other_state = one.optimizer.state, other.optimizer.state
        state[ours], other_state[theirs] = other_state[theirs], state[ours]


def _outcome(each: OptimizerCopy, position: int) -> list[Any]:
    param = each.params[position]
    settings = {
        key: value for key, value in each.group_of(param).items() if isinstance(value, float | Tensor)
    }
    return tree_leaves([param.data, each.optimizer.state[param], settings])


def _same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor):
            return one.shape == other.shape and torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
        return not isinstance(one, int | float) or one == other

    return len(ours) == len(theirs) and all(map(same, ours, theirs))


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """The two smallest parameters of each dimension, in each group."""
    kinds = defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if not nn.parameter.is_lazy(param) and (param.is_floating_point() or param.is_complex()):
                kinds[number, param.ndim].append(param)
    return [param for kind in kinds.values() for param in sorted(kind, key=Tensor.numel)[:2]]


class _MemoryWatch(TorchFunctionMode):
    is_reached = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_reached |= getattr(func, "__name__", "") in RAW_ACCESS
        return func(*args, **kwargs or {})


@contextmanager
def checking_step(
    optimizer: Optimizer, number: int, repeat: Callable[[Optimizer], object], consistency: Consistency
) -> Iterator[None]:
    """Around step `number`: a copy must give each group's smallest tensor the same update on its own."""
    chosen = []
    for group in optimizer.param_groups:
        stepped = [param for param in group["params"] if param.grad is not None and not param.grad.is_sparse]
        smallest = min(stepped, key=Tensor.numel, default=None)
        if smallest is not None and (smallest.numel() <= _SMALL_NUMEL or number % _INTERVAL == 0):
            chosen.append(smallest)
    each = OptimizerCopy(optimizer, {param: param for param in chosen})
    for twin, param in zip(each.params, chosen, strict=True):
        twin.grad = cast(Tensor, param.grad).clone()
    before = [twin.detach().clone() for twin in each.params]
    yield
    if chosen:
        each.step(each.params, repeat)
    for twin, param, start in zip(each.params, chosen, before, strict=True):
        alone, real = twin.detach(), param.detach()
        allowed = 1e-4 * (real - start).abs().max() + 1e-6 * real.abs()
        consistency.expect_false(
            ((alone - real).abs() > allowed).any(), misjudged(optimizer, "couples tensors")
        )


def misjudged(optimizer: Optimizer, what: str) -> str:
    return (
        f"{type(optimizer).__name__} now {what}, which it did not in the trial at set-up, so ZeRO's sharded "
        "steps are not those of one process. Use `ZeROStrategy(optimizer_sharding='none')`."
    )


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


class ShardingRule(NamedTuple):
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


def judge(optimizer: Optimizer, declared: str = "auto") -> ShardingRule:
    """The finest split that gives the unsharded result. A declared one counts where the trial cannot tell."""
    if declared == "none":
        return ShardingRule(Split.REPLICATED)
    if is_known(optimizer):
        return ShardingRule(
            Split.WHOLE_TENSORS if declared == "per_tensor" else KNOWN_SPLITS[type(optimizer)]
        )
    finding = _by_inspection(optimizer, declared) or run_trial(optimizer)
    if finding.objection and (finding.is_certain or declared == "auto"):
        return ShardingRule(Split.REPLICATED, finding.objection)
    split = DECLARED_SPLITS.get(declared, Split.WHOLE_TENSORS)
    return ShardingRule(split, is_repeatable=not finding.objection, needs_memory=finding.needs_memory)


def judge_together(optimizer: Optimizer, declared: str, control: ControlPlane) -> ShardingRule:
    """`judge` on all ranks, after a meeting, with a warning if the optimizer must stay whole."""
    verdict = judge(optimizer, declared)
    if not is_known(optimizer) and (rank := control.first_rank(bool(verdict.reason))) is not None:
        verdict = ShardingRule(Split.REPLICATED, control.share(verdict.reason, rank))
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
