"""Run `lightning-dp launch`, forked so that it starts at once, on ranks that import no torch."""

import json
import multiprocessing
import os
import socket
import time
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout, suppress

import psutil
import torch.distributed as dist

from lightning_dp.cli import main

# Announces itself, starts a child as a loader would, notes signals, and exits with the status in a file.
PUPPET = """
import json, os, signal, sys, time

def note(name, text):
    with open(f"{os.getpid()}.partial", "w") as file:
        file.write(text)
    os.rename(file.name, name)

def on_signal(number, _):
    note(f"{os.getpid()}.{signal.Signals(number).name}", "")

if not (worker := os.fork()):
    time.sleep(600)
    os._exit(0)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, on_signal)
facts = {"pid": os.getpid(), "worker": worker, "argv": sys.argv[1:], **os.environ}
note(f"{os.environ['RANK']}-{time.time_ns()}.start", json.dumps(facts))
while not os.path.lexists(f"{os.getpid()}.exit"):
    time.sleep(0.05)
sys.exit(int(os.readlink(f"{os.getpid()}.exit")))
"""


def wait_until(condition, deadline=120):
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Launcher:
    def __init__(self, folder, log, words, environment):
        self._log = log

        def start():
            os.chdir(folder)
            os.environ.update(environment)
            with open(log, "w", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
                try:
                    main(["launch", *words])
                except SystemExit as stop:
                    if isinstance(stop.code, str):
                        print(stop.code)
                    os._exit(1 if isinstance(stop.code, str) else stop.code)
                except BaseException:
                    traceback.print_exc()
                    os._exit(99)

        log.touch()
        self.process = multiprocessing.get_context("fork").Process(target=start)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def status(self, deadline=120):
        end = time.monotonic() + deadline
        while self.process.is_alive():
            assert time.monotonic() < end, f"the launcher hung:\n{self.output}"
            time.sleep(0.05)
        return self.process.exitcode

    def signal(self, number):
        os.kill(self.process.pid, number)

    def listeners(self):
        """The addresses on which it and all its descendants listen."""
        root, found = psutil.Process(self.process.pid), set()
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                found |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        return found


class Stage:
    """A folder in which launchers run puppets."""

    def __init__(self, folder):
        self.folder, self.launchers = folder, []
        (folder / "puppet.py").write_text(PUPPET)

    def launch(self, line, *words, **environment):
        log = self.folder / f"launcher{len(self.launchers)}.log"
        self.launchers.append(Launcher(self.folder, log, [*line.split(), *words], environment))
        return self.launchers[-1]

    def starts(self, rank="*"):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob(f"{rank}-*.start"))]

    def puppet(self, rank, life=0):
        return wait_until(lambda: self.starts(rank)[life:])[0]

    def end(self, *puppets, status=0):
        for puppet in puppets:
            (self.folder / f"{puppet['pid']}.exit").symlink_to(str(status))

    def wait_for_signal(self, puppet, name):
        wait_until((self.folder / f"{puppet['pid']}.{name}").exists)

    def declare(self, outcome, *present):
        """End the run, as the strategy does."""
        place = self.starts()[0]["LIGHTNING_DP_STORE"]
        if place.startswith("file://"):
            store = dist.FileStore(place.removeprefix("file://"), -1)
        else:
            store = dist.TCPStore(place.split(":")[0], int(place.split(":")[1]))
        for puppet in present:
            store.set(f"lightning_dp/ended/{puppet['LIGHTNING_DP_INCARNATION']}", "1")
        store.set("lightning_dp/outcome", outcome)

    def wait_until_gone(self, *puppets):
        pids = [puppet[key] for puppet in puppets or self.starts() for key in ("pid", "worker")]
        wait_until(lambda: all(map(is_gone, pids)), 30)

    def close(self):
        for launcher in self.launchers:
            launcher.process.kill()
            launcher.process.join()
        self.wait_until_gone()
