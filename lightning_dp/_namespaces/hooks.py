"""Act on a module if it gets imported, without being the one to import it."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[], None]]] = {}


def after_import(name: str, action: Callable[[], None]) -> None:
    """If the module is there already, `action` runs at once."""
    if not _actions:
        sys.meta_path.insert(0, _Watcher())
    _actions.setdefault(name, []).append(action)
    if name in sys.modules:
        action()


class _Watcher:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name not in _actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(_load, spec.loader.exec_module)
        return spec


def _load(load: Callable[[ModuleType], None], module: ModuleType) -> None:
    load(module)
    for action in list(_actions.get(module.__name__, ())):
        action()
