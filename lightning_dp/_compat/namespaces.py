"""Support for both of Lightning's namespaces, `lightning.pytorch` and `pytorch_lightning`.

Each has classes of its own and rejects the other's. So the modules that use Lightning are loaded a second
time under `lightning_dp.pl`, from the same source files but with their imports renamed. The layers below
them use no Lightning, and are shared.
"""

import builtins
import importlib.util
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

FIRST, SECOND = "lightning.pytorch", "pytorch_lightning"
OUR_PACKAGE = {FIRST: "lightning_dp", SECOND: "lightning_dp.pl"}

_LOADED_AGAIN = {
    **{f"lightning_dp.{name}": f"lightning_dp.pl.{name}" for name in ("loop", "strategies", "callbacks")},
    "lightning_dp._compat.lightning": "lightning_dp.pl._lightning",
}
_RENAMED = {FIRST: SECOND, "lightning.fabric": "lightning_fabric", **_LOADED_AGAIN}
_SOURCES = {copy: source for source, copy in _LOADED_AGAIN.items()}
_SOURCES["lightning_dp.pl.compression"] = "lightning_dp.compression"


def lightning_base(cls: object) -> type | None:
    """Return the `LightningModule` of either namespace from which `cls` derives."""
    modules = (f"{FIRST}.core.module", f"{SECOND}.core.module")
    return next((base for base in getattr(cls, "__mro__", ()) if base.__module__ in modules), None)


def namespace_of(cls: object) -> str:
    base = lightning_base(cls)
    return SECOND if base is not None and base.__module__.startswith(SECOND) else FIRST


def import_advice(instance: object) -> str:
    """Say which namespace one of our strategies or callbacks is for, and where to find the other's."""
    ours = next(cls for cls in type(instance).__mro__ if cls.__module__.startswith("lightning_dp."))
    own, other = (SECOND, FIRST) if ours.__module__.startswith("lightning_dp.pl.") else (FIRST, SECOND)
    return f"{type(instance).__name__} for `{own}`; for `{other}`, import it from `{OUR_PACKAGE[other]}`"


def version_mismatch() -> str | None:
    ours, theirs = (import_module(name).__version__ for name in ("lightning", SECOND))
    if ours.split(".")[:2] == theirs.split(".")[:2]:
        return None
    return (
        f"`lightning_dp.pl` needs the `pytorch_lightning` that goes with Lightning {ours}, but finds "
        f"{theirs}. Run `pip install pytorch-lightning=={ours}`."
    )


def register_with_pytorch_lightning() -> None:
    """Register the `ldp_*` names there too. Another version of it must go on working without us."""
    after_import(SECOND, lambda: version_mismatch() or import_module(OUR_PACKAGE[SECOND]))


def after_import(name: str, action: Callable[[], object]) -> None:
    """Run `action` now if the module is loaded, or else when the program imports it."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportListener(name, action))


class _ImportListener:
    """Waits for one import, and then removes itself from `sys.meta_path`."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        vars(spec.loader)["exec_module"] = execute_and_act
        return spec


class SecondCopyFinder:
    """Finds the source files of the submodules of `lightning_dp.pl`, whose import installs it."""

    @staticmethod
    def find_spec(name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if ".".join(name.split(".")[:3]) not in _SOURCES:
            return None
        source = _SOURCES.get(name, name)
        folders = [str(Path(__file__).parents[2].joinpath(*source.split(".")[:-1]))]
        found = PathFinder.find_spec(source, folders if name in _SOURCES else path)
        if found is None or found.origin is None:
            return None
        loader = _RenamingLoader(name, found.origin)
        locations = found.submodule_search_locations
        return importlib.util.spec_from_file_location(
            name, found.origin, loader=loader, submodule_search_locations=locations
        )


class _RenamingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_renamed}
        super().exec_module(module)


def _import_renamed(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    old = next((old for old in _RENAMED if f"{name}.".startswith(f"{old}.")), "")
    return __import__(_RENAMED.get(old, "") + name.removeprefix(old), *args, **kwargs)
