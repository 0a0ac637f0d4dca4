"""Serve the same glue to `pytorch_lightning`, whose classes are not those of `lightning.pytorch`.

`lightning_dp.pl.strategies` and `lightning_dp.pl.callbacks` are the packages of the same names, loaded a
second time with their imports renamed. The layers below them know no Lightning, and are shared.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_SECOND = "lightning_dp.pl"
_RENAMED = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "lightning_dp.strategies": f"{_SECOND}.strategies",
    "lightning_dp.callbacks": f"{_SECOND}.callbacks",
}


def serve_pytorch_lightning() -> None:
    """Our names get registered there too, whether it is imported before or after this package."""
    sys.meta_path.insert(0, _Finder())
    if "pytorch_lightning" in sys.modules:
        _register_names()


def _register_names() -> None:
    ours, theirs = (import_module(name).__version__ for name in ("lightning", "pytorch_lightning"))
    if ours.split(".")[:2] == theirs.split(".")[:2]:  # another version must go on importing without us
        import_module(f"{_SECOND}.strategies.names").register_names()


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        loader: type[SourceFileLoader] = _Renaming
        if name == "pytorch_lightning":
            loader = _Registering
        elif not name.startswith(f"{_SECOND}."):
            return None
        elif name.rpartition(".")[0] == _SECOND:
            path = [str(Path(__file__).parent)]
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = loader(name, spec.loader.path)
        return spec


class _Renaming(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_renamed}
        super().exec_module(module)


class _Registering(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register_names()


def _import_renamed(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    package = ".".join(name.split(".")[:2])
    return __import__(_RENAMED.get(package, package) + name.removeprefix(package), *args, **kwargs)
