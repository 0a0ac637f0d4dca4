"""Replicas as real processes that outlive each other, with faults at chosen steps."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.diloco import Local, assert_equal, make_diloco
from tests.support.training import make_trainer, weights_of

DEADLINE = 150
PATIENT = {"grace_period": 100, "heartbeat_timeout": 40, "timeout": 140}
"""So that no replica is late or dead by accident."""


def wait_until(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


class Job:
    """Ranks started by hand: they have a port and a rank each, and no process group."""

    def __init__(self, folder, ranks, **environment):
        self.folder, self.ranks, self.processes = Path(folder), ranks, {}
        self.folder.mkdir(exist_ok=True)
        self.environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **environment}
        self.environment["TMPDIR"] = str(self.folder)
        self._started = []

    def start(self, ranks, function, *args, **kwargs):
        def main(rank):
            os.chdir(self.folder)
            faulthandler.dump_traceback_later(DEADLINE - 1, file=2)
            os.environ.update(self.environment, LOCAL_RANK=str(rank), DEVICES=str(self.ranks))
            tempfile.tempdir = None
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                result = {"error": type(error).__name__, "text": str(error), "trace": traceback.format_exc()}
                result["code"] = getattr(error, "code", None)
            torch.save(result, f"{rank}.result")
            os._exit(0)

        for rank in ranks:
            (self.folder / f"{rank}.result").unlink(missing_ok=True)
            self.processes[rank] = multiprocessing.get_context("fork").Process(target=main, args=(rank,))
            self._started.append(self.processes[rank])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
                self.processes[rank].start()

    def send(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def await_exit(self, rank):
        wait_until(lambda: not self.processes[rank].is_alive())

    def await_file(self, name):
        wait_until(lambda: (self.folder / name).exists() or not any(p.is_alive() for p in self._started))

    def outcome(self, rank):
        self.await_exit(rank)
        return torch.load(self.folder / f"{rank}.result", weights_only=False)

    def results(self, ranks):
        results = [self.outcome(rank) for rank in ranks]
        assert not any("error" in result for result in results), "\n".join(
            r.get("trace", "") for r in results
        )
        return results

    def close(self):
        for process in self._started:
            process.kill()
            process.join()


def host_store(job):
    """In a process of its own, as `lightning-dp launch` does. Returns a function that connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

        def serve():
            settings = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
            store = dist.TCPStore("127.0.0.1", port, **settings)
            time.sleep(DEADLINE)
            return store.num_keys()

        job.start(["store"], serve)
    job.environment["LIGHTNING_DP_STORE"] = f"127.0.0.1:{port}"
    return lambda: dist.TCPStore("127.0.0.1", port)


@contextmanager
def job_of(folder, ranks, **environment):
    job = Job(folder, ranks, **environment)
    try:
        yield job
    finally:
        job.close()


class Scripted(Local):
    """`script[rank, global_step]` is called before that step. It notes the steps that it trains."""

    batches = 12
    script = {}  # noqa: RUF012

    @staticmethod
    def coordinator():
        return Scripted.strategy._replicas.coordinator

    def on_fit_start(self):
        Scripted.strategy = self.trainer.strategy
        self.steps, self.replicas = [], []

    def on_train_batch_start(self, batch, batch_idx):
        self.script.get((self.global_rank, self.global_step), tuple)()
        self.steps.append(self.global_step)

    def on_train_batch_end(self, *_):
        self.replicas.append(int(self.trainer.callback_metrics.get("diloco/replicas", 0)))
        Path(f"{self.global_rank}.at{self.global_step}").touch()


def assert_agree(results):
    for result in results:
        assert_equal(result["weights"], results[0]["weights"])


def wait_for_a_joiner():
    wait_until(Scripted.coordinator()._rules._joiners)


def after(name):
    return lambda: wait_until(Path(name).exists)


def fit(case, strategy, ckpt_path=None, **settings):
    model = case()
    chosen = make_diloco(**{**PATIENT, **strategy})
    settings = {"devices": int(os.environ["DEVICES"]), **case.trainer_settings(), **settings}
    trainer = make_trainer(chosen, **settings)
    trainer.fit(model, ckpt_path=ckpt_path)
    return {
        "weights": weights_of(model),
        "seen": model.seen,
        "steps": getattr(model, "steps", None),
        "replicas": getattr(model, "replicas", None),
        "global_step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "writes": trainer.is_global_zero,
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "best": trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_path,
        "sent": chosen.traffic.bytes_sent,
    }


def main():
    """Under Lightning's own launcher, whose observer looks at the children every 5 s."""

    def outlast_the_observer():
        Scripted.strategy.launcher.unobserved[0].wait()
        time.sleep(6)

    os.environ["DEVICES"], Scripted.script = "2", {(1, 1): die, (0, 2): outlast_the_observer}
    print(fit(Scripted, {"min_replicas": 1, "transport": "auto"})["replicas"][-1], "left")


if __name__ == "__main__":
    main()
