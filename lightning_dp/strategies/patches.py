"""Overrides on objects that Lightning or the user has made, for the length of one run."""

from contextlib import ExitStack
from typing import Any


def override_on(instance: object, name: str, value: Any, undo: ExitStack) -> None:
    """Shadow an attribute on one instance, whose class, and so its checkpoint key, stays as it is."""
    fields = vars(instance)
    if name in fields:
        undo.callback(fields.__setitem__, name, fields[name])
    else:
        undo.callback(fields.pop, name, None)
    fields[name] = value
