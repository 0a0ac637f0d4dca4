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

from lightning_dp._namespaces import FIRST, OUR_PACKAGE, SECOND
from lightning_dp._namespaces.hooks import after_import

_GLUE = {f"lightning_dp.{name}": f"{OUR_PACKAGE[SECOND]}.{name}" for name in ("strategies", "callbacks")}
_RENAMED = {FIRST: SECOND, "lightning.fabric": "lightning_fabric", **_GLUE}
_LOADED_AGAIN = {*_GLUE.values(), f"{OUR_PACKAGE[SECOND]}.compression"}


def serve_pytorch_lightning() -> None:
    """Our names get registered there too, whether it is imported before or after this package."""
    sys.meta_path.insert(0, _Finder())
    after_import(SECOND, _register_names)


def version_mismatch() -> str | None:
    ours, theirs = (import_module(name).__version__ for name in ("lightning", SECOND))
    if ours.split(".")[:2] == theirs.split(".")[:2]:
        return None
    return (
        f"`lightning_dp.pl` needs the `pytorch_lightning` that goes with Lightning {ours}, but finds "
        f"{theirs}. Run `pip install pytorch-lightning=={ours}`."
    )


def _register_names() -> None:
    if version_mismatch() is None:  # another version must go on importing without us
        import_module(f"{OUR_PACKAGE[SECOND]}.strategies.names").register_names()


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if ".".join(name.split(".")[:3]) not in _LOADED_AGAIN:
            return None
        spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])] if name in _LOADED_AGAIN else path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Renaming(name, spec.loader.path)
        return spec


class _Renaming(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_renamed}
        super().exec_module(module)


def _import_renamed(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    package = ".".join(name.split(".")[:2])
    return __import__(_RENAMED.get(package, package) + name.removeprefix(package), *args, **kwargs)
