"""What elastic replicas tell each other through the store, and how each finds out who is alive.

Note [Merges]

Each replica writes a *heartbeat* under the key of its slot. All share one *record*, which changes only by
compare-and-set, so none of them is in charge. Any member may put a *plan* for a merge into it. The plan's
members then work out the result, and say in their heartbeats that they hold it. Once all do, any of them
*commits* the plan, and only then does the result count. If one fails first, the plan is withdrawn, and
nothing has changed.

The store holds `Heartbeat`, `Plan` and `RunRecord` as JSON, so their field names are part of its format.
"""

import json
import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum, auto
from typing import Any

import torch.distributed as dist

from lightning_dp.diloco.elastic.store import StoreClient

FINISHED = "finished"
SIGNALLED = "stopped: SIGTERM"
REQUEUED = "stopped: requeue signal"

PREFIX = "lightning_dp/elastic/"
_OUTCOME = "lightning_dp/outcome"
_RECORD, _NOTES, _JOB = PREFIX + "record", PREFIX + "notes", PREFIX + "job"
_BLANK = "{}"
_SECONDS_BETWEEN_PROBES = 0.5
_SECONDS_FROM_CLAIM_TO_HEARTBEAT = 2.0
_ADVICE = (
    "Give each job a `MASTER_PORT` or a `LIGHTNING_DP_STORE` of its own. The running job is not affected."
)


@dataclass(frozen=True)
class ElasticSettings:
    """The strategy's arguments for elastic replicas, and what the environment says about the job."""

    min_replicas: int
    asynchronous: bool
    grace_period: float
    heartbeat_timeout: float
    timeout: float
    patience: float  # How long a run waits for a replica or a store of which there is no sign.
    incarnation: str = ""  # It is set under `lightning-dp launch`, whose store serves one job only.
    job: str = ""  # The job's name, if its launcher or the user gives one.
    address: str | None = None  # The address to listen on. With None, Gloo chooses.


class Ask(IntEnum):
    """What a replica's training thread is waiting for."""

    NOTHING = 0
    JOIN = auto()
    ROUND = auto()
    VIEW = auto()  # It wants to see the mean of the replicas, which changes nothing.
    DONE = auto()  # It has reached `max_steps` or `max_epochs`.
    STOP = auto()  # It wants the run to end early.
    LEAVE = auto()  # It has received a signal.
    ANSWER = auto()  # It responds to the record, which calls all replicas to the last merge.


@dataclass
class Heartbeat:
    """What one replica publishes about itself."""

    token: str = ""  # It names one replica for one `fit` of one process.
    fit: int = 0  # How many runs the script has completed before this one.
    job: str = ""
    command: int = 0  # A checksum of the command line.
    run: str = ""  # `RunRecord.run`, once the replica has been a member.
    pulse: int = 0  # It grows with every write, so that the heartbeat changes.
    gone: bool = False
    commits: int = 0  # `RunRecord.commits` of the record that `ask` refers to.
    ask: int = Ask.NOTHING
    signal: str = ""  # The outcome that the signal which this replica has received would give the run.
    step: int = 0
    global_step: int = 0
    batches: int = 0  # The length of its epoch, if that is known.
    speed: float = 0.0
    has_data: bool = False  # Whether it is past `prepare_data`.
    has_saved: bool = False  # Whether it knows that the last checkpoint is written.
    first_batch: int | None = None  # A checksum of its first batch.
    holds: int = 0  # The number of the last plan whose result it holds.
    failed: int = 0  # The number of the last plan that failed here.
    knocked: int = -1  # `RunRecord.plans` when it last probed the others.
    door: list[Any] = field(default_factory=list)  # The host and port of its `LivenessProbe`.
    unreachable: list[str] = field(default_factory=list)  # The replicas that its last probe did not reach.


@dataclass
class Plan:
    """A proposed merge. See Note [Merges]."""

    number: int
    kind: int  # `Ask.JOIN` begins the run, and `STOP` ends it. The other kinds are `ROUND` and `VIEW`.
    members: list[str]
    askers: list[str]  # The replicas whose training waits for it. The first gives joiners what they need.
    joiners: list[str]
    step: int
    global_step: int
    outcome: str = ""


@dataclass
class RunRecord:
    """The state of the run that all replicas share. See Note [Merges]."""

    fit: int = -1
    run: str = ""  # The token of the replica that began the run.
    plans: int = 0
    commits: int = 0
    committed: int = 0  # The number of the last plan that was committed.
    failures: int = 0  # How many plans have failed since then.
    plan: Plan | None = None
    members: list[str] = field(default_factory=list)
    """The replicas that hold the global state. The first is the *writer* of checkpoints and logs."""
    overtaken: int = 0  # In an asynchronous run, how many deltas have arrived since the writer's last.
    absent: dict[str, int] = field(default_factory=dict)  # Who missed the last merge, and at which step.
    step: int = 0
    global_step: int = 0
    looked: int = -1  # The step of the last `VIEW`.
    calling: str = ""  # If set, all replicas are called to the last merge, and this will be the outcome.
    outcome: str = ""

    @classmethod
    def parse(cls, text: str) -> "RunRecord":
        fields = json.loads(text)
        plan = fields.pop("plan", None)
        return cls(**fields, plan=plan and Plan(**plan))


def to_json(entry: Heartbeat | RunRecord) -> str:
    return json.dumps(asdict(entry))


def describe_change(before: list[str], now: list[str], slots: int) -> str:
    lost = sorted(slot_of(token) for token in before if token not in now)
    joined = sorted(slot_of(token) for token in now if token not in before and before)
    changes = "".join(f"; {which} {verb}" for verb, which in (("lost", lost), ("joined", joined)) if which)
    return f"DiLoCo has {len(now)} of {slots} replicas: {sorted(map(slot_of, now))}{changes}."


def slot_of(token: str) -> int:
    return int(token.partition(":")[0])


def heartbeat_keys(slots: int) -> list[str]:
    return [f"{PREFIX}beat/{slot}" for slot in range(slots)]


class Membership:
    """One replica's view of the store: the record, the heartbeats, and who is alive.

    A replica is alive while its heartbeat changes, so no two hosts' clocks are compared.
    """

    def __init__(self, client: StoreClient, slots: int, heartbeat_timeout: float) -> None:
        self.client, self.slots = client, slots
        self.record = RunRecord()
        self.heartbeats: dict[str, Heartbeat] = {}
        self.pulsing: set[str] = set()
        """The replicas whose heartbeats have been seen to change. Others may be left from an earlier job."""
        self.dead: set[str] = set()  # The replicas that a probe has found dead, until their next heartbeat.
        self.now = 0.0  # This clock counts only time in which this process ran and the store answered.
        self._timeout, self._pulse_seconds = heartbeat_timeout, min(heartbeat_timeout / 20, 0.5)
        # The order matters: reads are not atomic.
        self._keys = [_RECORD, *heartbeat_keys(slots), _JOB, _NOTES]
        self._texts = [""] * len(self._keys)
        self._heard = [0.0] * slots
        self._by_slot = [Heartbeat() for _ in range(slots)]
        self._read_at = self._written_at = time.monotonic()
        self._written = Heartbeat()
        self._prepared: dist.Store | None = None

    def read(self) -> None:
        texts = [value.decode() for value in self.client.call(self._read)]
        now = time.monotonic()
        self.now, self._read_at = self.now + min(now - self._read_at, self._timeout / 8), now
        old, self._texts = self._texts, texts
        if texts[0] != old[0]:
            self.record = RunRecord.parse(texts[0])
        for slot, (text, before) in enumerate(zip(texts[1:-2], old[1:-2], strict=True)):
            if text != before:
                self._by_slot[slot], self._heard[slot] = Heartbeat(**json.loads(text)), self.now
                self.dead.discard(self._by_slot[slot].token)
                if before:
                    self.pulsing.add(self._by_slot[slot].token)
        self.heartbeats = {beat.token: beat for beat in self._by_slot if beat.token}

    def silent(self) -> list[Heartbeat]:
        """Return the heartbeats of replicas that count as alive, but have missed a pulse."""
        living = self.living().values()
        return [
            beat for beat in living if self.now - self._heard[slot_of(beat.token)] > 2 * self._pulse_seconds
        ]

    def is_alive(self, token: str) -> bool:
        beat = self.heartbeats.get(token)
        if beat is None or beat.gone or token in self.dead:
            return False
        return self.now - self._heard[slot_of(token)] <= self._timeout

    def living(self) -> dict[str, Heartbeat]:
        return {token: beat for token, beat in self.heartbeats.items() if self.is_alive(token)}

    def write(self, beat: Heartbeat) -> None:
        """Publish a change at once, unless it is mere progress, which waits for the next pulse."""
        old, now = self._written, time.monotonic()
        same = replace(beat, pulse=old.pulse, step=old.step, global_step=old.global_step, speed=old.speed)
        if same != old or now - self._written_at > self._pulse_seconds:
            new = replace(beat, pulse=old.pulse + 1)
            self.client.call(lambda store: store.set(self._keys[1 + slot_of(new.token)], to_json(new)))
            self._written, self._written_at = new, now

    def amend(self, record: RunRecord) -> None:
        """Replace the record, unless another replica has changed it since the last `read`."""
        old = self._texts[0]
        self.client.call(lambda store: store.compare_set(_RECORD, old, to_json(record)))

    @property
    def job(self) -> str:
        """The last named job that has claimed the store."""
        return "" if self._texts[-2] == _BLANK else self._texts[-2]

    def claim_for(self, job: str) -> None:
        """Claim the store for `job`, unless another job has claimed it since the last `read`."""
        old = self._texts[-2]
        self.client.call(lambda store: store.compare_set(_JOB, old, job))

    def post_notes(self, run: str, notes: Any) -> None:
        self.client.call(lambda store: store.set(_NOTES, json.dumps({run: notes}, default=str)))

    def notes_of(self, run: str) -> Any:
        return json.loads(self._texts[-1] or _BLANK).get(run)

    def publish_outcome(self, outcome: str) -> None:
        """Publish the run's outcome. An empty one means that a new run has begun."""
        self.client.call(
            lambda store: store.set(_OUTCOME, outcome) if outcome else store.delete_key(_OUTCOME)
        )

    def publish_ending(self, incarnation: str) -> None:
        """Make the launcher wait for this process from now on, however long its script goes on."""
        self.client.call(lambda store: store.set(f"lightning_dp/ended/{incarnation}", "1"))

    def _read(self, store: Any) -> list[bytes]:
        if store is not self._prepared:  # a read of a missing key would wait
            for key in self._keys:
                store.compare_set(key, "", _BLANK)
            self._prepared = store
        return store.multi_get(self._keys)


class LivenessProbe:
    """Finds out what the store cannot tell: which replicas reach each other, and that a silent one has ended.

    Each replica that has an address listens on a port, where it only accepts connections and closes them.
    """

    def __init__(self, beat: Heartbeat, address: str | None, seconds: float) -> None:
        self._heartbeat, self._seconds = beat, seconds
        self._listener: socket.socket | None = None
        self._thread: threading.Thread | None = None
        self._probed_at = 0.0
        if address is not None:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
            self._listener.setblocking(False)
            beat.door = [*self._listener.getsockname()[:2]]

    def accept_pending(self) -> None:
        with suppress(OSError):
            while self._listener is not None:
                self._listener.accept()[0].close()

    def check_links(self, others: Sequence[Heartbeat], plan_number: int) -> None:
        """Try to connect to `others` in the background, and put the result into this replica's heartbeat."""

        def report(errors: dict[str, OSError]) -> None:
            self._heartbeat.unreachable = list(errors)
            self._heartbeat.knocked = plan_number

        self._in_background(others, report)

    def detect_dead(self, silent: Sequence[Heartbeat], dead: set[str]) -> None:
        """Add to `dead` the replicas that refuse a connection, long before their silence would tell."""

        def report(errors: dict[str, OSError]) -> None:
            dead.update(token for token, error in errors.items() if isinstance(error, ConnectionRefusedError))

        if silent and time.monotonic() - self._probed_at > _SECONDS_BETWEEN_PROBES:
            self._probed_at = time.monotonic()
            self._in_background(silent, report)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _in_background(
        self, others: Sequence[Heartbeat], report: Callable[[dict[str, OSError]], None]
    ) -> None:
        def try_all() -> None:
            with ThreadPoolExecutor() as pool:
                errors = zip(others, pool.map(self._try, others), strict=True)
                report({other.token: error for other, error in errors if error is not None})

        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=try_all, daemon=True)
            self._thread.start()

    def _try(self, other: Heartbeat) -> OSError | None:
        try:
            if other.door:
                socket.create_connection((other.door[0], other.door[1]), self._seconds).close()
        except OSError as error:
            return error
        return None


def command_checksum() -> int:
    return zlib.crc32(repr([*map(os.path.basename, sys.argv[:1]), *sys.argv[1:]]).encode())


def named_job(name: str) -> str:
    return f"'{name}'"


def launched_job(process: str) -> str:
    return f"on {socket.gethostname()} under process {process}"


def _is_launcher_alive(job: str) -> bool:
    """Check the launcher's process, because a job has no heartbeats between two calls of `fit`."""
    if job.startswith(launched_job("")):
        with suppress(OSError):
            os.kill(int(job.rpartition(" ")[2]), 0)
            return True
    return False


class Admission:
    """Makes sure that no other job is running at the store, before a replica writes there.

    What an ended job has left in the store looks the same at first. So the replica waits until each heartbeat
    in its way has either changed or counts as dead.
    """

    def __init__(self, membership: Membership, probe: LivenessProbe, beat: Heartbeat) -> None:
        self.refusal = ""
        self._membership, self._probe, self._heartbeat = membership, probe, beat
        self._is_granted = False
        self._claim = ("", 0.0)  # The job that has claimed the store, and when this replica first saw that.

    def is_granted(self) -> bool:
        """Call it after each read of the store, until it returns True or sets `refusal`."""
        if self._is_granted:
            return True
        membership, job = self._membership, self._heartbeat.job
        rivals, reason = self._rivals()
        if any(rival.token in membership.pulsing for rival in rivals):
            self.refusal = f"{reason} {_ADVICE}"
        elif job and membership.job != job and _is_launcher_alive(membership.job):
            self.refusal = f"Another job, which is {membership.job}, is using this job's store. {_ADVICE}"
        elif rivals:
            self._probe.detect_dead(rivals, membership.dead)
        elif job and membership.job != job:
            self._claim_the_store()
        else:
            self._is_granted = True
        return self._is_granted

    def _rivals(self) -> tuple[list[Heartbeat], str]:
        """Return the heartbeats that may be another job's, and the refusal in case they are alive."""
        membership, own, slot = self._membership, self._heartbeat, slot_of(self._heartbeat.token)
        living = list(membership.living().values())
        has_a_name = any(beat.job.startswith("'") for beat in living)  # Then all its ranks must have it.
        if membership.job != own.job and (own.job or has_a_name):
            other = next((f", which is {beat.job}," for beat in living if beat.job), "")
            return living, f"Another job{other} is using this job's store."
        before = next((beat for beat in membership.heartbeats.values() if slot_of(beat.token) == slot), None)
        if before in living:
            return [before], f"Replica {slot} is running already, so this process belongs to another job."
        if before is not None and before.run and before.command != own.command and not own.job:
            return [beat for beat in living if beat.run == before.run], (
                f"Replica {slot} of the job at this store had another script or other command-line "
                "arguments, so this process belongs to another job. If it does not, "
                "give all replicas one name in `LIGHTNING_DP_JOB`."
            )
        return [], ""

    def _claim_the_store(self) -> None:
        membership = self._membership
        if self._claim[0] != membership.job:
            self._claim = (membership.job, membership.now)
        may_be_starting = membership.job and all(
            beat.job != membership.job for beat in membership.heartbeats.values()
        )
        if not may_be_starting or membership.now - self._claim[1] > _SECONDS_FROM_CLAIM_TO_HEARTBEAT:
            membership.claim_for(self._heartbeat.job)
