"""Copies of an optimizer that step copies of a few parameters, to see what it does at no risk."""

import copy
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.engine.registry import parameters_of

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
