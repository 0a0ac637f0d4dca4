"""The kernel's view of the network: what a process has sent, and a throttled loopback."""

import ctypes
import os
import shutil
import socket
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

from benchmarks.settings import BenchmarkError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
# tcpi_bytes_sent and tcpi_bytes_retrans, at their place in the kernel's `struct tcp_info`.
_TCP_COUNTERS = struct.Struct("=200xQQ")


def bytes_sent() -> int:
    """Payload sent so far on this process's open TCP sockets.

    Counting by socket needs no privilege and cannot see another process's traffic.
    """
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # Not TCP, or closed since the listing.
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(descriptor))) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_COUNTERS.size)
            if len(info) < _TCP_COUNTERS.size:
                raise BenchmarkError("this kernel does not count bytes by socket; that needs Linux 4.19")
            sent, resent = _TCP_COUNTERS.unpack(info)
            total += sent - resent
    return total


def enter_slow_link(ranks: int) -> None:
    """Move this process into a new network namespace whose loopback carries 1 Gbit/s a rank."""
    _enter_new_namespace()  # Raises unless it worked, so the host's loopback is never throttled.
    _configure("ip", "link set lo up")
    _configure("tc", f"qdisc add dev lo root tbf rate {ranks}gbit burst 1mb latency 200ms")


def _enter_new_namespace() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_CLONE_NEWNET) == 0:
        return
    # An ordinary user may configure a network only as root of a user namespace of their own.
    user, group = os.geteuid(), os.getegid()
    try:
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    except OSError as error:
        raise BenchmarkError(
            f"--slow-link could not make a network namespace ({error}). Run it as root (in a container, "
            "with CAP_SYS_ADMIN and CAP_NET_ADMIN), or allow unprivileged user namespaces."
        ) from error


def _configure(program: str, arguments: str) -> None:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if path is None:
        raise BenchmarkError(f"--slow-link needs `{program}`; install iproute2")
    done = subprocess.run([path, *arguments.split()], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"--slow-link: `{program} {arguments}` failed: {done.stderr.strip()}")
