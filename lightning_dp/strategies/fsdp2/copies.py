"""Make `copy.deepcopy` and `pickle` of a sharded module give an ordinary one, with whole weights."""

import copy
import copyreg
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def hidden_from_copies(model: nn.Module) -> Iterator[None]:
    """Copies will lack the attributes, hooks and classes that the modules get in this context."""
    before = {module: _Looks(module) for module in _modules(model)}
    yield
    for module in _modules(model):
        added = _Additions(module, before.get(module) or _Looks(module))
        if added.any:
            vars(module).update(__deepcopy__=added.deep_copy, __reduce_ex__=added.reduce)


class Compiled:
    """A compiled `forward`, of which a copy gets the original, bound to itself."""

    def __init__(self, forward: Callable[..., Any], options: dict[str, Any]) -> None:
        self.__wrapped__ = forward
        self._compiled = torch.compile(forward, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __reduce__(self) -> Any:
        return copy.copy, (self.__wrapped__,)


class _Looks:
    def __init__(self, module: nn.Module) -> None:
        self.kind = type(module)
        self.attributes = set(vars(module))
        self.hooks = {name: set(value) for name, value in vars(module).items() if _holds_hooks(name, value)}


class _Additions:
    def __init__(self, module: nn.Module, before: _Looks) -> None:
        now = _Looks(module)
        self._module = module
        self._kinds = now.kind, before.kind
        self._attributes = now.attributes - before.attributes
        self._hooks = {name: keys - before.hooks.get(name, set()) for name, keys in now.hooks.items()}
        self.any = bool(self._attributes or any(self._hooks.values()))
        self._attributes |= {"__deepcopy__", "__reduce_ex__"}

    def deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        with self._removed():
            return copy.deepcopy(self._module, memo)

    def reduce(self, protocol: int) -> Any:
        with self._removed():
            recipe: Any = self._module.__reduce_ex__(protocol)
            build, arguments, *rest = recipe
            if build is copyreg.__newobj__:  # type: ignore[attr-defined]  # pickle would compare the classes
                build, arguments = copyreg._reconstructor, (type(self._module), object, None)  # type: ignore[attr-defined]
            return build, arguments, *rest

    @contextmanager
    def _removed(self) -> Iterator[None]:
        module, fields, kind = self._module, vars(self._module), type(self._module)
        plain = {name: value for name, value in fields.items() if name not in self._attributes}
        for name, ours in self._hooks.items():
            plain[name] = type(fields[name])(item for item in fields[name].items() if item[0] not in ours)
        object.__setattr__(module, "__dict__", plain)
        object.__setattr__(module, "__class__", self._kinds[1] if kind is self._kinds[0] else kind)
        try:
            yield
        finally:
            object.__setattr__(module, "__class__", kind)
            object.__setattr__(module, "__dict__", fields)


def _holds_hooks(name: str, value: Any) -> bool:
    return isinstance(name, str) and name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
