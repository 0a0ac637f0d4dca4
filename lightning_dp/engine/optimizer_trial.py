"""Find out whether an unknown optimizer treats each tensor alone: by a trial, and then in every step."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import methodcaller
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.trees import is_plain, leaves
from lightning_dp.engine.optimizer_copies import OptimizerCopy, leaving_no_trace
from lightning_dp.engine.registry import parameters_of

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
