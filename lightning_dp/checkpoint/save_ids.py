"""The name of one save, which is part of the names of the files that it writes.

It tells which process is saving. So a later save can remove what a killed one has left, and leave alone
what another job is still writing, without locks, which object stores and some cluster file systems lack.
"""

import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

LENGTH = 24
_PATTERN = re.compile(rf"(?<=[-_])[0-9a-f]{{{LENGTH}}}\b")
_SECONDS_UNTIL_ABANDONED = 6 * 3600


class SaveId(str):
    """The save counts as under way for as long as its process holds this object."""


_under_way: WeakValueDictionary[str, SaveId] = WeakValueDictionary()


def new() -> SaveId:
    text = f"{_host()}{os.getpid():08x}{secrets.token_hex(4)}"
    _under_way[text] = save_id = SaveId(text)
    return save_id


def in_name(file_name: str) -> str | None:
    return found[0] if (found := _PATTERN.search(file_name)) else None


def has_ended(save_id: str, last_write: Callable[[], float]) -> bool:
    """Whether that save will write nothing more. Of another host's, only its age can tell."""
    if save_id.startswith(_host()) and os.name == "posix":
        if (process := int(save_id[8:16], 16)) == os.getpid():
            return save_id not in _under_way
        try:
            os.kill(process, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() - last_write() > _SECONDS_UNTIL_ABANDONED


def _host() -> str:
    """Equal only in processes that see the same process ids, which two containers do not."""
    facts = socket.gethostname()
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(facts.encode()).hexdigest()[:8]
