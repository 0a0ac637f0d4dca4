"""What launchers and replicas tell each other through the store.

A call to a store that is cut off blocks, so a thread makes them, and supervision reads its last results.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lightning_dp.cli.launch.job import Job, LaunchError, listen, say
from lightning_dp.cli.launch.store import PATIENCE_SECONDS, Place, wait_for

_OUTCOME = "lightning_dp/outcome"
_ENDED = "lightning_dp/ended/{}"
_SHAPE = "lightning_dp/launch/shape"
_MASTER = "lightning_dp/launch/master"
_PULSE = "lightning_dp/launch/pulse/{}"
_LEFT = "left"
_PULSE_SECONDS = 1.0
_ANSWER_SECONDS = 5.0


class Board:
    def __init__(self, place: Place, job: Job, is_host: bool) -> None:
        self.place, self._job, self._is_host = place, job, is_host
        self.outcome: str | None = None
        """`finished` or `stopped: <reason>`, once the strategy has ended the run."""
        self.present_at_the_end: set[str] = set()
        self._pulses: dict[int, tuple[str | None, float]] = {}
        self._store: dist.Store | None = wait_for(place)
        self._wake, self._answered = threading.Event(), threading.Condition()
        self._last_look, self._is_closing = 0.0, False
        self.master = self._register() if job.replicas else ("", 0)
        """For strategies that are not elastic."""

    def watch(self, incarnations: Callable[[], list[str]]) -> None:
        self._thread = threading.Thread(target=self._watch, args=(incarnations,), daemon=True)
        self._thread.start()

    def refresh(self) -> None:
        """Learn all that was written before this call, if the store answers."""
        now = time.monotonic()
        with self._answered:
            self._wake.set()
            self._answered.wait_for(lambda: self._last_look > now, _ANSWER_SECONDS)

    def is_needed_elsewhere(self, is_ending: bool) -> bool:
        """Whether this launcher hosts the store, and another may still use it."""
        if not (pulses := list(self._pulses.values())):
            return not self._job.replicas and not is_ending  # a store on its own waits for the first host
        patience = self._job.grace_period if is_ending else PATIENCE_SECONDS
        done = (_LEFT, None) if is_ending else (_LEFT,)
        return any(pulse not in done and time.monotonic() - since < patience for pulse, since in pulses)

    def close(self) -> bool:
        """False if the thread is still blocked on the store."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(_ANSWER_SECONDS)
        return not self._thread.is_alive()

    def _read(self, key: str) -> str | None:
        assert self._store is not None
        return self._store.get(key).decode(errors="replace") if self._store.check([key]) else None

    def _register(self) -> tuple[str, int]:
        job, store = self._job, self._store
        assert store is not None
        if (outcome := self._read(_OUTCOME)) is not None:
            raise LaunchError(f"the run at {self.place} is over ({outcome}). A new run needs a new store.")
        shape = f"--replicas {job.replicas} --replica-size {job.replica_size} --num-nodes {job.num_nodes}"
        if (first := store.compare_set(_SHAPE, "", shape).decode()) != shape:
            raise LaunchError(f"the run at {self.place} has {first}, but this host has {shape}.")
        key = _PULSE.format(job.node_rank)
        if (pulse := self._read(key)) not in (None, _LEFT):
            time.sleep(3 * _PULSE_SECONDS)
            if self._read(key) not in (pulse, _LEFT):
                raise LaunchError(f"--node-rank {job.node_rank} is running already. Give each host its own.")
        store.set(key, "starting")
        with listen(job.address, 0) as free:
            master = f"{job.address} {free.getsockname()[1]}"
        if job.node_rank == 0:
            store.set(_MASTER, master)
        deadline = time.monotonic() + _ANSWER_SECONDS  # an elastic run needs no first host
        while not store.check([_MASTER]) and time.monotonic() < deadline:
            time.sleep(0.1)
        address, port = (self._read(_MASTER) or master).split()
        return address, int(port)

    def _watch(self, incarnations: Callable[[], list[str]]) -> None:
        while not self._is_closing:
            self._wake.clear()
            began, was_connected = time.monotonic(), self._store is not None
            try:
                self._store = self._store or self.place.connect()
                self._beat(str(began))
                self._look(incarnations())
                if not was_connected:
                    say(f"the store at {self.place} answers again.")
            except (OSError, RuntimeError):
                if was_connected and self.outcome is None:
                    say(f"the store at {self.place} does not answer. No replica can join without it.")
                self._store = None
            with self._answered:
                self._last_look = began
                self._answered.notify_all()
            if not self._is_closing:
                self._wake.wait(_PULSE_SECONDS)
        with suppress(OSError, RuntimeError):
            self._beat(_LEFT)

    def _beat(self, pulse: str) -> None:
        if self._job.replicas and self._store is not None:
            self._store.set(_PULSE.format(self._job.node_rank), pulse)

    def _look(self, incarnations: list[str]) -> None:
        outcome = self._read(_OUTCOME)
        if outcome is not None:
            self.present_at_the_end |= {name for name in incarnations if self._read(_ENDED.format(name))}
        self.outcome = outcome
        if self._is_host and (shape := self._read(_SHAPE)):
            for node in range(int(shape.split()[-1])):
                if self._job.replicas and node == self._job.node_rank:
                    continue
                pulse = self._read(_PULSE.format(node))
                if node not in self._pulses or self._pulses[node][0] != pulse:
                    self._pulses[node] = (pulse, time.monotonic())
