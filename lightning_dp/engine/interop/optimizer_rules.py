"""Decide how an optimizer's work may be sharded between the ranks.

Known optimizers are those in a table, and those that `quantised_state.py` describes. Any other is sharded
only if a trial on copies shows that it treats each tensor independently, and every step checks that again.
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
from lightning_dp.engine.interop.quantised_state import blocks_of, library_of
from lightning_dp.engine.layout import Geometry, Split
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam

DECLARED_SPLITS = {"elementwise": Split.EVEN, "per_tensor": Split.WHOLE_TENSORS, "none": Split.REPLICATED}
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, OneBitAdam),
)
# Only the exact class counts, since a subclass may do anything in its `step`.
KNOWN_SPLITS: dict[type, Split] = {
    **dict.fromkeys(_ELEMENTWISE, Split.EVEN),
    **dict.fromkeys((optim.Adafactor, optim.Muon, LARS, LAMB), Split.WHOLE_TENSORS),
}
BOUND_FIELDS = ("step", "__getstate__", "_lightning_dp_stepper", "_lightning_dp_rates")
"""The attributes that schedulers and we put on an optimizer, and that belong to that one object."""
RAW_ACCESS = ("data_ptr", "untyped_storage", "numpy", "__array__", "__dlpack__")
_INTERNAL_PREFIXES = ("_lightning_dp", "_distributed", "_is_param")
_MIN_STEPS, _MAX_STEPS, _ELEMENTS_STEPPED = 4, 64, 2**24
# A larger tensor's step is checked only now and then. A prime interval reaches every phase of a cycle.
_SMALL_NUMEL, _INTERVAL = 2**16, 17


class ShardingRule(NamedTuple):
    """How an optimizer may be sharded, as `choose_sharding_rule` has decided."""

    split: Split
    reason: str = ""  # why it cannot be sharded
    is_repeatable: bool = False  # whether `checking_step` can repeat its step on a copy
    needs_memory: bool = False  # whether it reaches a parameter's memory without torch's operators
    block: int = 1  # how many elements its state quantises together

    def split_of(self, geometry: Geometry) -> tuple[Split, int]:
        """Return the split for one parameter, and the multiple of elements at which it may be cut."""
        if self.block == 1 or self.split is not Split.EVEN:
            return self.split, 1
        # Blocks follow the order of the indices, and shards follow the order in memory.
        is_contiguous = torch.empty_strided(geometry.shape, geometry.stride, device="meta").is_contiguous()
        return (Split.EVEN, self.block) if is_contiguous else (Split.WHOLE_TENSORS, 1)


class _TrialResult(NamedTuple):
    """What speaks against sharding an optimizer, if anything."""

    obstacle: str = ""
    is_certain: bool = True
    needs_memory: bool = False


def choose_sharding_rule(optimizer: Optimizer, declared: str = "auto") -> ShardingRule:
    """Return the finest split that gives the unsharded result. `declared` counts if a trial cannot tell."""
    if declared == "none":
        return ShardingRule(Split.REPLICATED)
    if (blocks := blocks_of(optimizer)) is not None and is_known(optimizer):
        is_even = blocks.may_cut and declared != "per_tensor"
        return ShardingRule(Split.EVEN if is_even else Split.WHOLE_TENSORS, block=blocks.size)
    if is_known(optimizer):
        split = Split.WHOLE_TENSORS if declared == "per_tensor" else KNOWN_SPLITS[type(optimizer)]
        return ShardingRule(split)
    result = _by_inspection(optimizer, declared) or _run_trial(optimizer)
    if result.obstacle and (result.is_certain or declared == "auto"):
        return ShardingRule(Split.REPLICATED, result.obstacle)
    split = DECLARED_SPLITS.get(declared, Split.WHOLE_TENSORS)
    return ShardingRule(split, is_repeatable=not result.obstacle, needs_memory=result.needs_memory)


def agree_on_sharding_rule(optimizer: Optimizer, declared: str, control: ControlPlane) -> ShardingRule:
    """Choose the rule on all ranks, after a negotiation, and warn if the optimizer cannot be sharded."""
    rule = choose_sharding_rule(optimizer, declared)
    if not is_known(optimizer) and (rank := control.first_rank(bool(rule.reason))) is not None:
        rule = ShardingRule(Split.REPLICATED, control.share(rule.reason, rank))
        warn_of_whole_state(optimizer, rule.reason, control)
    return rule


def is_known(optimizer: Optimizer) -> bool:
    is_listed = type(optimizer) in KNOWN_SPLITS or blocks_of(optimizer) is not None
    return is_listed and not _has_replaced_step(optimizer)


def has_own_format(optimizer: Optimizer) -> bool:
    """Whether only the optimizer itself knows what its state dict means."""
    is_custom = _overrides(optimizer, "state_dict") or _overrides(optimizer, "load_state_dict")
    return is_custom and blocks_of(optimizer) is None


def warn_of_whole_state(optimizer: Optimizer, reason: str, control: ControlPlane) -> None:
    params = (param for param in parameters_of(optimizer) if not nn.parameter.is_lazy(param))
    mib = sum(param.numel() * param.dtype.itemsize for param in params) / 2**20
    warnings.warn(
        f"{type(optimizer).__name__} steps unsharded, since {reason}. Every rank needs memory for all its "
        f"parameters ({mib:.3g} MiB), their gradients and its whole state, in place of "
        f"1/{control.world_size} of what this strategy shards.",
        stacklevel=1,
    )


@contextmanager
def checking_step(
    optimizer: Optimizer, number: int, repeat: Callable[[Optimizer], object], consistency: Consistency
) -> Iterator[None]:
    """Check that a copy of the optimizer, stepping only each group's smallest tensor, updates it equally."""
    chosen = []
    for group in optimizer.param_groups:
        stepped = [param for param in group["params"] if param.grad is not None and not param.grad.is_sparse]
        smallest = min(stepped, key=Tensor.numel, default=None)
        if smallest is not None and (smallest.numel() <= _SMALL_NUMEL or number % _INTERVAL == 0):
            chosen.append(smallest)
    each = OptimizerCopy(optimizer, {param: param for param in chosen})
    for copied, param in zip(each.params, chosen, strict=True):
        copied.grad = cast(Tensor, param.grad).clone()
    before = [copied.detach().clone() for copied in each.params]
    yield
    if chosen:
        each.step(each.params, repeat)
    for copied, param, start in zip(each.params, chosen, before, strict=True):
        alone, real = copied.detach(), param.detach()
        allowed = 1e-4 * (real - start).abs().max() + 1e-6 * real.abs()
        differs = ((alone - real).abs() > allowed).any()
        consistency.expect_false(differs, trial_mismatch_message(optimizer, "couples tensors"))


def trial_mismatch_message(optimizer: Optimizer, what: str) -> str:
    return (
        f"{type(optimizer).__name__} now {what}, which it did not in the trial at set-up, so ZeRO's sharded "
        "steps are not those of one process. Use `ZeROStrategy(optimizer_sharding='none')`."
    )


def _by_inspection(optimizer: Optimizer, declared: str) -> _TrialResult | None:
    attributes = (leaf for value in vars(optimizer).values() for leaf in tree_leaves(value))
    if isinstance(optimizer, optim.LBFGS):
        return _TrialResult("it couples all parameters")
    if any(isinstance(attribute, Optimizer) for attribute in attributes) or "state" not in vars(optimizer):
        return _TrialResult("it wraps other optimizers")
    if library_of(optimizer) is not None:
        return _TrialResult("your code has changed a method of this optimizer, which quantises its state")
    if _has_replaced_step(optimizer):
        return _TrialResult("your code has replaced its `step`, which a trial cannot copy", is_certain=False)
    if hasattr(optimizer, "eval"):
        return _TrialResult("its `eval()` rewrites weights from its state, outside the step")
    if _overrides(optimizer, "state_dict") and declared == "auto":
        return _TrialResult("it saves its state in a way of its own", is_certain=False)
    return None


def _has_replaced_step(optimizer: Optimizer) -> bool:
    """Whether anyone but us or torch's schedulers has replaced `step` on this optimizer object."""
    step = vars(optimizer).get("step")
    while step is not None and (function := getattr(step, "__func__", step)) is not type(optimizer).step:
        module_name = getattr(function, "__globals__", {}).get("__name__", "")
        if not module_name.startswith(("torch.", "lightning_dp.")):
            return True
        step = getattr(function, "__wrapped__", None)
    return False


def _overrides(optimizer: Optimizer, method: str) -> bool:
    return getattr(type(optimizer), method, None) is not getattr(Optimizer, method)


class OptimizerCopy:
    """A copy of an optimizer that steps copies of a few parameters, to observe it without side effects."""

    def __init__(self, original: Optimizer, values: Mapping[Tensor, Tensor]) -> None:
        """`values` maps each parameter that is to be copied to the copy's initial values."""
        self.optimizer = object.__new__(type(original))
        self.params = [_copy_parameter(param, start) for param, start in values.items()]
        # If the optimizer keeps its own list of parameters, those that are not copied are empty in it.
        memo: dict[int, Any] = dict.fromkeys(map(id, parameters_of(original)), nn.Parameter(torch.empty(0)))
        memo |= {id(param): copied for param, copied in zip(values, self.params, strict=True)}
        memo[id(original)] = self.optimizer
        state = {param: original.state[param] for param in values if param in original.state}
        memo[id(original.state)] = defaultdict(dict, copy.deepcopy(state, memo))
        for name, value in vars(original).items():
            if name not in BOUND_FIELDS:
                fresh = OrderedDict() if name.endswith("_hooks") else copy.deepcopy(value, memo)
                vars(self.optimizer)[name] = fresh
        self._members = [set(group["params"]) for group in self.optimizer.param_groups]

    def step(self, chosen: Sequence[Tensor], call: Callable[[Optimizer], object]) -> None:
        """Restrict the parameter groups to `chosen`, some of `params`, and run `call` on the optimizer."""
        for group, members in zip(self.optimizer.param_groups, self._members, strict=True):
            group["params"] = [param for param in chosen if param in members]
        call(self.optimizer)

    def group_of(self, param: Tensor) -> dict[str, Any]:
        return next(g for g, m in zip(self.optimizer.param_groups, self._members, strict=True) if param in m)


@contextmanager
def preserving_rng(device: torch.device) -> Iterator[list[bool]]:
    """Restore all random generators afterwards. The yielded list then tells whether any was used."""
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


def _copy_parameter(param: Tensor, start: Tensor) -> Tensor:
    copied = nn.Parameter(start.detach().clone())
    vars(copied).update(
        {name: v for name, v in vars(param).items() if not name.startswith(_INTERNAL_PREFIXES)}
    )
    return copied


class _NotShardable(Exception):
    """Ends a trial. Its message says why the optimizer cannot be sharded."""


def _run_trial(optimizer: Optimizer) -> _TrialResult:
    """Step a few parameters together, and again on two simulated ranks that swap them halfway."""
    sample = _sample(optimizer)
    device = sample[0].device if sample and not sample[0].is_meta else torch.device("cpu")
    obstacle, memory = "", _RawAccessMode()
    try:
        with preserving_rng(device) as drew, torch.inference_mode(False):
            _compare(optimizer, sample, device, memory)
    except _NotShardable as error:
        obstacle = str(error)
    except Exception as error:
        obstacle = f"a trial step on a copy of it raised {type(error).__name__}: {error}"
        return _TrialResult(obstacle, is_certain=False)
    if any(drew):
        return _TrialResult(
            "it draws random numbers, so a trial cannot tell whether it couples tensors", False
        )
    return _TrialResult(obstacle, needs_memory=memory.is_reached)


def _compare(
    optimizer: Optimizer, sample: list[Tensor], device: torch.device, memory: "_RawAccessMode"
) -> None:
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").to(device)

    starts = {param: noise(param) for param in sample}
    together, *apart = (OptimizerCopy(optimizer, starts) for _ in range(3))
    for group in (group for each in (together, *apart) for group in each.optimizer.param_groups):
        if "lr" in group:  # A warm-up may have made it zero, which would hide every difference.
            group["lr"] = group.get("initial_lr") or group["lr"] or 1e-3
    steps = min(_MAX_STEPS, max(_MIN_STEPS, _ELEMENTS_STEPPED // max(1, sum(map(Tensor.numel, sample)))))
    positions = range(len(sample))
    for step in range(steps):
        # Successive gradients share a direction, as real ones do. Unequal scales expose a global norm.
        gradients = [(start + noise(start)) * 100.0 ** (i % 2) for i, start in enumerate(starts.values())]
        with memory if step < _MIN_STEPS else nullcontext():
            _step(together, positions, gradients)
        if step == steps // 2:
            _swap_parameters(*apart)
        for rank, each in enumerate(apart):
            _step(each, positions[rank ^ (step >= steps // 2) :: 2], gradients)
    for position in positions:
        if not _same(_outcome(together, position), _outcome(apart[position % 2 ^ 1], position)):
            raise _NotShardable(
                "its update of one tensor depends on others, or on state outside `self.state`"
            )
    if _overrides(optimizer, "load_state_dict"):
        _compare_resumes(together, [OptimizerCopy(optimizer, starts) for _ in range(3)], gradients)


def _compare_resumes(saver: OptimizerCopy, fresh: list[OptimizerCopy], gradients: list[Tensor]) -> None:
    """Check that a custom `load_state_dict` treats one rank's tensors as it treats them among all."""
    saved, positions = saver.optimizer.state_dict(), range(len(saver.params))
    keys = (key for group in saved["param_groups"] for key in group["params"])
    key_of = dict(zip(parameters_of(saver.optimizer), keys, strict=True))
    for each, own in zip(fresh, (positions, positions[::2], positions[1::2]), strict=True):
        state = {key: saved["state"].get(key, {}) for key in (key_of[saver.params[p]] for p in own)}
        packed = copy.deepcopy({**saved, "state": {key: values for key, values in state.items() if values}})
        each.step(each.params, methodcaller("load_state_dict", packed))
        _step(each, own, gradients)
    if not all(_same(_outcome(fresh[0], p), _outcome(fresh[1 + p % 2], p)) for p in positions):
        raise _NotShardable("its `load_state_dict` needs the state of all parameters")


def _step(each: OptimizerCopy, positions: range, gradients: list[Tensor]) -> None:
    for param, gradient in zip(each.params, gradients, strict=True):
        param.grad = gradient.clone()
    before, untouched = [param.detach().clone() for param in each.params], list[bool]()

    def closure() -> Any:
        untouched.append(_same(each.params, before))
        return torch.tensor(1.0)

    has_closure = takes_closure(each.optimizer)
    chosen = [each.params[p] for p in positions]
    each.step(chosen, lambda o: o.step(closure=closure) if has_closure else o.step())
    if len(untouched) > 1 or not all(untouched):
        raise _NotShardable("it moves the weights before it computes gradients, in the middle of its `step`")
    if not all(_same([each.params[p]], [before[p]]) for p in range(len(before)) if p not in positions):
        raise _NotShardable("it keeps a list of parameters outside `param_groups`")
    for key, state in each.optimizer.state.items():
        is_sendable = all(is_plain(leaf) or isinstance(leaf, Tensor) for _, leaf in leaves(state))
        if not (isinstance(key, Tensor) and is_sendable):
            raise _NotShardable("its state holds more than each parameter's tensors and numbers")


def takes_closure(optimizer: Optimizer) -> bool:
    parameters = inspect.signature(optimizer.step).parameters
    return "closure" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _swap_parameters(one: OptimizerCopy, other: OptimizerCopy) -> None:
    for ours, theirs in zip(one.params, other.params, strict=True):
        ours.data, theirs.data = theirs.data, ours.data
        state, other_state = one.optimizer.state, other.optimizer.state
        state[ours], other_state[theirs] = other_state[theirs], state[ours]


def _outcome(each: OptimizerCopy, position: int) -> list[Any]:
    param = each.params[position]
    group = each.group_of(param)
    settings = {key: value for key, value in group.items() if isinstance(value, float | Tensor)}
    return tree_leaves([param.data, each.optimizer.state[param], settings])


def _same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor):
            return one.shape == other.shape and torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
        return not isinstance(one, int | float) or one == other

    return len(ours) == len(theirs) and all(map(same, ours, theirs))


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """Return the two smallest parameters with each number of dimensions, from each group."""
    kinds = defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if not nn.parameter.is_lazy(param) and (param.is_floating_point() or param.is_complex()):
                kinds[number, param.ndim].append(param)
    return [param for kind in kinds.values() for param in sorted(kind, key=Tensor.numel)[:2]]


class _RawAccessMode(TorchFunctionMode):
    """Notices whether the optimizer reaches a tensor's memory without torch's operators."""

    is_reached = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_reached |= getattr(func, "__name__", "") in RAW_ACCESS
        return func(*args, **kwargs or {})
