"""Start a job's ranks in a process group of their own, and collect how each one ended."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.campaign.faults import EPOCHS
from tests.campaign.job import fit, timeout_for

DEADLINE = 60
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000


def enter_namespaces(folder):
    """Give this process a network of its own, and a small disk for checkpoints."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_MOUNTS | _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "cannot create namespaces")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder / "saved"], check=True)
    mend_network()


def mend_network():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def may_create_namespaces():
    command = ["unshare", "--mount", "--net", "ip", "link", "set", "lo", "up"]
    with suppress(OSError):
        return subprocess.run(command, capture_output=True).returncode == 0
    return False


def run(job, folder, epochs=EPOCHS, fault=None, ckpt_path="last"):
    """For each rank a report. Its `end` is "finished", "signal N", "hung" or the error."""
    scratch = type(folder)(tempfile.mkdtemp(dir=folder))
    fork, processes = multiprocessing.get_context("fork"), []
    ready = fork.Event()

    def main(rank):
        ready.wait()
        os.chdir(scratch)
        log = open(f"{rank}.log", "w")  # noqa: SIM115
        os.dup2(log.fileno(), 2)
        faulthandler.dump_traceback_later(DEADLINE - 2, file=log)
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TMPDIR=str(scratch))
        tempfile.tempdir, report = None, {"end": "finished"}
        if fault is not None and fault.kind == "sigusr1":  # as `lightning-dp launch` starts a rank
            os.environ["LIGHTNING_DP_INCARNATION"] = "1"
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        try:
            if job.strategy != "elastic":
                store = dist.FileStore("store", job.world_size)
                timeout = timedelta(seconds=timeout_for(fault))  # as Lightning would pass it
                dist.init_process_group("gloo", None, timeout, job.world_size, rank, store)
            fit(job, folder, epochs, fault, ckpt_path, report)
        except BaseException as error:
            report["end"] = "".join(traceback.format_exception_only(error))
            report["trace"] = traceback.format_exc()
        torch.save(report | {"time": time.monotonic()}, f"{rank}.partial")
        os.rename(f"{rank}.partial", f"{rank}.report")
        os._exit(0)

    for rank in range(job.world_size):
        processes.append(fork.Process(target=main, args=(rank,)))
        processes[-1].start()
        os.setpgid(processes[-1].pid, processes[0].pid)
    ready.set()
    frozen, end = fault.victim if fault and fault.kind == "freeze" else None, time.monotonic() + DEADLINE

    def is_awaited(rank):
        return processes[rank].is_alive() and not (rank == frozen and (folder / "struck").exists())

    while any(map(is_awaited, range(job.world_size))) and time.monotonic() < end:
        time.sleep(0.02)
    reports = [_report(scratch, rank, process, is_awaited(rank)) for rank, process in enumerate(processes)]
    with suppress(ProcessLookupError):
        os.killpg(processes[0].pid, signal.SIGKILL)
    for process in processes:
        process.join()
    return reports


def _report(scratch, rank, process, has_hung):
    if (path := scratch / f"{rank}.report").exists():
        return torch.load(path)
    log = (scratch / f"{rank}.log").read_text()
    number = signal.SIGSTOP if process.exitcode is None else -process.exitcode
    return {"end": "hung" if has_hung else f"signal {int(number)}", "trace": log}
