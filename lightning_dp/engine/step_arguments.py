"""The arguments of a call to an optimizer's `step`, whose closure can be replaced where it was given."""

import inspect
from collections.abc import Callable
from typing import Any

Closure = Callable[[], Any]


class StepArguments:
    def __init__(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._position: int | None = None
        closure = kwargs.get("closure")
        if args and "closure" not in kwargs:
            names = list(inspect.signature(step).parameters)
            position = names.index("closure") if "closure" in names else 0
            if position < len(args):
                self._position, closure = position, args[position]
        self.closure: Closure | None = closure if callable(closure) else None

    def with_closure(self, closure: Closure) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.closure is None:
            return self._args, self._kwargs
        if self._position is None:
            return self._args, {**self._kwargs, "closure": closure}
        return (*self._args[: self._position], closure, *self._args[self._position + 1 :]), self._kwargs

    def call(self, step: Callable[..., Any], closure: Closure) -> Any:
        args, kwargs = self.with_closure(closure)
        return step(*args, **kwargs)
