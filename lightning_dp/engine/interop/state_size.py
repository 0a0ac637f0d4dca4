"""Find how much state an optimizer will keep, by stepping a copy of it on a small tensor."""

import math
from collections import defaultdict
from itertools import zip_longest

import torch
from torch import Tensor, optim
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_dp.engine.interop.optimizer_rules import OptimizerCopy, preserving_rng, takes_closure
from lightning_dp.engine.quantised.weights import inner_tensors

# Each side of the small tensor has a prime of its own, so a state tensor's size reveals the sides it spans.
_PRIMES = (3, 5, 7, 11, 13, 17)
# Factors of the first sides, by dimensions. 8-bit optimizers keep tiny tensors and partial blocks in fp32.
_FACTORS = {1: (4096,), 2: (64, 64), 3: (16, 16), 4: (16, 16)}


def state_per_element(optimizer: Optimizer) -> dict[int, float]:
    """Return the bytes of state for each element of a trained parameter, by its id, when stepped in fp32.

    It passes on whatever the optimizer raises, if it cannot be copied or stepped.
    """
    sizes: dict[int, float] = {}
    for group in optimizer.param_groups:
        probed: dict[int, list[Tensor]] = {}
        for param in (p for p in group["params"] if p.requires_grad and not is_lazy(p) and p.numel()):
            if isinstance(optimizer, optim.LBFGS):  # Its history grows for many steps.
                sizes[id(param)] = 4 * (2 * group["history_size"] + 2)
                continue
            if param.ndim not in probed:
                probed[param.ndim] = _state_after_a_step(optimizer, param)
            nbytes = sum(tensor.nbytes * _growth(tensor, param.shape) for tensor in probed[param.ndim])
            sizes[id(param)] = nbytes / param.numel()
    return sizes


def _small_shape(ndim: int) -> list[int]:
    return list(map(math.prod, zip_longest(_PRIMES[:ndim], _FACTORS.get(ndim, ()), fillvalue=1)))


def _state_after_a_step(optimizer: Optimizer, param: Tensor) -> list[Tensor]:
    if any(isinstance(leaf, Optimizer) for leaf in tree_leaves(list(vars(optimizer).values()))):
        raise TypeError("it wraps other optimizers, whose state a copy does not show")
    device = torch.device("cpu") if param.is_meta else param.device
    without_state = object.__new__(type(optimizer))  # so that no state of the full size is copied
    vars(without_state).update(vars(optimizer), state=defaultdict(dict))
    # torchao would compile a step for the small tensor.
    with preserving_rng(device), torch.inference_mode(False), torch.compiler.set_stance("force_eager"):
        small = torch.ones(_small_shape(param.ndim), dtype=torch.float32, device=device)
        each = OptimizerCopy(without_state, {param: small})
        each.params[0].grad = small.to_sparse(1) if isinstance(optimizer, optim.SparseAdam) else small
        for group in each.optimizer.param_groups:  # These change no sizes, and need a particular device.
            group.update((key, False) for key in ("fused", "capturable") if key in group)
        closure = {"closure": lambda: torch.ones(())} if takes_closure(each.optimizer) else {}
        if hasattr(each.optimizer, "train"):  # A schedule-free optimizer steps only in that mode.
            each.step(each.params, lambda copy: copy.train())  # type: ignore[attr-defined]
        each.step(each.params, lambda copy: copy.step(**closure))  # type: ignore[arg-type]
    leaves = tree_leaves(list(each.optimizer.state.values()))
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim)
    return [part for tensor in tensors for part in inner_tensors(tensor).values() or [tensor]]


def _growth(state: Tensor, shape: torch.Size) -> float:
    """How much larger a tensor of the small one's state is for a parameter of `shape`."""
    sides = list(zip(_PRIMES, _small_shape(len(shape)), shape, strict=False))
    # A square of a side, such as Shampoo's, has a limit on its size. It is taken to grow with the parameter.
    is_square = any(state.numel() % prime**2 == 0 for prime, _, _ in sides)
    spanned = (real / small for prime, small, real in sides if is_square or state.numel() % prime == 0)
    return math.prod(spanned) * math.prod(shape[len(sides) :])
