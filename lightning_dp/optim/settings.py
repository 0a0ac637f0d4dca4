"""Check a parameter group's settings."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch.optim.optimizer import Optimizer

Rule = tuple[Callable[[Any], bool], str]
NOT_NEGATIVE: Rule = (lambda value: value >= 0, "zero or more")
POSITIVE: Rule = (lambda value: value > 0, "a positive number")
BETAS: Rule = (lambda betas: len(betas) == 2 and all(0 <= b < 1 for b in betas), "two numbers in [0, 1)")


def check_group(optimizer: Optimizer, group: dict[str, Any], rules: Mapping[str, Rule]) -> None:
    for name, (is_valid, wanted) in rules.items():
        value = group.get(name, optimizer.defaults[name])
        with suppress(TypeError):  # such as "1e-3", which YAML reads as a string
            if is_valid(value):
                continue
        raise ValueError(f"`{name}={value!r}` is not valid for {type(optimizer).__name__}. Give {wanted}.")
