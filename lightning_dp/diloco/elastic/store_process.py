"""A process that holds the store for ranks on several hosts, and outlives the rank that has started it.

It is run by its path, which spares it the imports of Lightning.
"""

import json
import os
import socket
import subprocess
import sys
import time

import torch.distributed as dist


def hold_store(listener: socket.socket, beats: list[str], seconds: float) -> None:
    """Start the process. It ends after the caller, once all heartbeats are gone or silent for `seconds`."""
    arguments = json.dumps([listener.fileno(), os.getpid(), beats, seconds])
    subprocess.Popen(
        [sys.executable, __file__, arguments],
        pass_fds=[listener.fileno()],
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _serve(descriptor: int, parent: int, keys: list[str], seconds: float) -> None:
    listener = socket.socket(fileno=descriptor)
    host, port = listener.getsockname()[:2]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    beats, heard = [], time.monotonic()  # type: ignore[var-annotated]
    while True:
        time.sleep(0.2)
        before, beats = beats, [json.loads(store.get(key)) for key in keys if store.check([key])]
        if beats != before or os.getppid() == parent:
            heard = time.monotonic()
        elif time.monotonic() - heard > seconds or all(beat.get("gone", True) for beat in beats):
            return


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
