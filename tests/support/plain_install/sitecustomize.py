"""Hide the large packages that only our extras bring. Python runs this if its folder is on PYTHONPATH."""

import importlib.metadata
import sys

_HIDDEN = ("matplotlib", "scipy", "transformers")
_version = importlib.metadata.version


def _version_unless_hidden(name):
    if name in _HIDDEN:
        raise importlib.metadata.PackageNotFoundError(name)
    return _version(name)


importlib.metadata.version = _version_unless_hidden
sys.modules.update(dict.fromkeys(_HIDDEN))
