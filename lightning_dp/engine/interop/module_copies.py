"""Make `copy.deepcopy` and `pickle` of a module give an ordinary one, without our hooks and attributes.

Exporting a sharded model is refused, since torch would record our all-gathers or fail with an internal error.
"""

import copy
import copyreg
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn

BEFORE_SCRIPTING = "__prepare_scriptable__"
_PREFIX = "_lightning_dp"
_RECORD = f"{_PREFIX}_additions"


class _Additions:
    """Records what torch has added to a module for us. Our own additions are recognised by their origin."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.classes: dict[type, type] = {}
        """Maps a class that has replaced the module's own to the original."""
        self.attributes: set[str] = set()
        self.hooks: set[int] = set()

    def deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        with self._removed():
            return copy.deepcopy(self.module, memo)

    def reduce(self, protocol: int) -> Any:
        module_class = type(self.module)
        with self._removed():
            reduced: Any = self.module.__reduce_ex__(protocol)
            build, arguments, *rest = reduced
            if build is copyreg.__newobj__ and module_class in self.classes:  # type: ignore[attr-defined]
                # With `__newobj__`, pickle would refuse a class that is not the object's current one.
                build, arguments = copyreg._reconstructor, (type(self.module), object, None)  # type: ignore[attr-defined]
            return build, arguments, *rest

    @contextmanager
    def _removed(self) -> Iterator[None]:
        before = type(self.module), vars(self.module)
        set_class_and_fields(self.module, *ordinary_form(self.module))
        try:
            yield
        finally:
            set_class_and_fields(self.module, *before)


def hide_from_copies(module: nn.Module) -> None:
    """Leave our additions out of the module's copies. Call it when adding a hook or an attribute."""
    if _RECORD not in vars(module):
        additions = _Additions(module)
        # With None, `deepcopy` goes on to `__reduce_ex__`, and a wrapper that forwards attributes stays one.
        deep_copy = additions.deep_copy if hasattr(type(module), "__deepcopy__") else None
        vars(module).update({_RECORD: additions}, __reduce_ex__=additions.reduce, __deepcopy__=deep_copy)


def stop_hiding(root: nn.Module) -> None:
    """Undo `hide_from_copies` on the modules that have nothing left to hide."""
    for module in modules_of(root):
        fields = vars(module)
        if _RECORD in fields:
            module_class, ordinary = ordinary_form(module)
            rest = fields.keys() - {_RECORD, "__reduce_ex__", "__deepcopy__"}
            is_unchanged = all(name in ordinary and ordinary[name] is fields[name] for name in rest)
            if is_unchanged and module_class is type(module):
                del fields[_RECORD], fields["__reduce_ex__"], fields["__deepcopy__"]


@contextmanager
def hiding_additions(root: nn.Module) -> Iterator[None]:
    """Copies will lack the attributes, hooks and classes that the modules get in this context."""
    before = {module: (type(module), set(vars(module)), _hook_ids(module)) for module in modules_of(root)}
    yield
    for module in modules_of(root):
        now = type(module), set(vars(module)), _hook_ids(module)
        module_class, attributes, hooks = before.get(module, now)
        vars(module).pop(_RECORD, None)
        hide_from_copies(module)
        additions = vars(module)[_RECORD]
        additions.attributes, additions.hooks = now[1] - attributes, now[2] - hooks
        if module_class is not now[0]:
            additions.classes[now[0]] = module_class
            vars(module)["__deepcopy__"] = (
                additions.deep_copy if hasattr(module_class, "__deepcopy__") else None
            )


def ordinary_form(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """Return the class and attributes that the module would have without us. Nothing unchanged is copied."""
    fields = vars(module)
    additions = fields.get(_RECORD) or _Additions(module)
    tables = {name: value for name, value in fields.items() if _holds_hooks(name, value)}
    hooks = additions.hooks | {key for table in tables.values() for key, h in table.items() if _is_ours(h)}
    hidden = additions.attributes | ({"__reduce_ex__", "__deepcopy__"} if _RECORD in fields else set())
    ordinary = {}
    for name, value in fields.items():
        if name in tables and not hooks.isdisjoint(value):
            ordinary[name] = type(value)(item for item in value.items() if item[0] not in hooks)
        elif name == "_parameters" and _is_ours(value):
            ordinary[name] = dict(dict.items(value))
        elif name == "forward" and _is_ours(value):
            if (inner := _unwrapped(value)) is not None and not _is_method(inner, module):
                ordinary[name] = inner
        elif name == BEFORE_SCRIPTING and _is_ours(value):
            continue
        elif name not in hidden and not str(name).startswith(_PREFIX):
            ordinary[name] = value
    return additions.classes.get(type(module), type(module)), ordinary


def set_class_and_fields(module: nn.Module, module_class: type, fields: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", fields)
    object.__setattr__(module, "__class__", module_class)


def modules_of(root: nn.Module) -> list[nn.Module]:
    """Return the modules that can be hooked, which are all but the scripted ones."""
    return [module for module in root.modules() if not isinstance(module, torch.jit.ScriptModule)]


def _hook_ids(module: nn.Module) -> set[int]:
    return {key for name, table in vars(module).items() if _holds_hooks(name, table) for key in table}


def _holds_hooks(name: str, value: Any) -> bool:
    return isinstance(name, str) and name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _is_ours(value: Any) -> bool:
    origin = value.func if isinstance(value, partial) else value
    return (getattr(origin, "__module__", None) or "").startswith("lightning_dp.")


def _unwrapped(forward: Any) -> Any:
    while _is_ours(forward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def _is_method(forward: Any, module: nn.Module) -> bool:
    return isinstance(forward, MethodType) and forward.__func__ is type(module).forward


def refuse_scripting(module: nn.Module) -> None:
    vars(module)[BEFORE_SCRIPTING] = _refuse


def refuse_if_exporting() -> None:
    # In torch 2.11, `torch.compile` replaces a call of `is_exporting()` with True.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        _refuse()


def _refuse() -> NoReturn:
    raise RuntimeError(
        "This model is sharded, and TorchScript, ONNX and `torch.export` need whole weights. Export it "
        "inside `with trainer.strategy.full_parameters():`, entered on all ranks, or give the strategy "
        "`unshard_after_run=True`."
    )
