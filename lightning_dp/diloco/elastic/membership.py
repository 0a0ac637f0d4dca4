"""What replicas tell each other through the store, as JSON.

Note [Merges]

Each replica writes a *beat* under the key of its slot. All share one *record*, which changes only by
compare-and-set, so none of them is in charge. Any member may put a *plan* into it. The plan's members then
work out the result, and say in their beats that they hold it. Once all do, any of them *commits* the plan,
and only then does the result count. If one fails first, the plan is withdrawn, and nothing has changed.

One replica's view of the store: the record, the others' beats, and who is alive.

What the store cannot tell: which replicas reach each other, and that a silent one has ended.

Before a replica writes to the store, it makes sure that no other job is running there.

What a job that has ended left in the store looks the same at first. Only heartbeats that change tell them
apart, so the replica waits until each one in its way has either changed or counts as dead.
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


@dataclass(frozen=True)
class ElasticSettings:
    min_replicas: int
    asynchronous: bool
    grace_period: float
    heartbeat_timeout: float
    timeout: float
    patience: float
    """How long a run waits for a replica or a store of which there is no sign."""
    incarnation: str = ""
    """Set under `lightning-dp launch`, whose store serves one job only."""
    job: str = ""
    """Names the job, if its launcher or the user does."""
    address: str | None = None
    """The one to listen on. With None, Gloo chooses."""


class Ask(IntEnum):
    """Why a replica's training waits."""

    NOTHING = 0
    JOIN = auto()
    ROUND = auto()
    LOOK = auto()
    """For the mean of the replicas, which changes nothing."""
    DONE = auto()
    """It has reached `max_steps` or `max_epochs`."""
    STOP = auto()
    """It wants the run to end early."""
    LEAVE = auto()
    """It has had a signal."""
    ANSWER = auto()
    """The record calls all replicas to the last merge."""


@dataclass
class Beat:
    token: str = ""
    """Names one replica for one `fit` of one process."""
    fit: int = 0
    """How many runs the script has completed before this one."""
    job: str = ""
    command: int = 0
    """A checksum of the command line."""
    run: str = ""
    """The record's, once it has been a member."""
    pulse: int = 0
    gone: bool = False
    commits: int = 0
    """Of the record that `ask` refers to."""
    ask: int = Ask.NOTHING
    signal: str = ""
    """The outcome that a signal to this replica would give the run."""
    step: int = 0
    global_step: int = 0
    batches: int = 0
    """In an epoch, if that is known."""
    speed: float = 0.0
    has_data: bool = False
    """Whether it is past `prepare_data`."""
    has_saved: bool = False
    """Whether it knows that the last checkpoint is written."""
    first_batch: int | None = None
    """A checksum."""
    holds: int = 0
    failed: int = 0
    knocked: int = -1
    """These three are numbers of plans."""
    liveness_probe: list[Any] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)


@dataclass
class Plan:
    number: int
    kind: int
    """JOIN begins the run, and STOP ends it. The others are ROUND and LOOK."""
    members: list[str]
    askers: list[str]
    """Those whose training waits for this merge. The first gives the joiners what they need."""
    joiners: list[str]
    step: int
    global_step: int
    outcome: str = ""


@dataclass
class RunRecord:
    fit: int = -1
    run: str = ""
    """The token of the replica that began it."""
    plans: int = 0
    commits: int = 0
    committed: int = 0
    """The number of the last plan that was."""
    failures: int = 0
    plan: Plan | None = None
    members: list[str] = field(default_factory=list)
    """Those that hold the global state. The first writes checkpoints and logs."""
    overtaken: int = 0
    """When asynchronous: how many have arrived since the writer last did."""
    absent: dict[str, int] = field(default_factory=dict)
    """The members that missed the last merge, and their steps then."""
    step: int = 0
    global_step: int = 0
    looked: int = -1
    calling: str = ""
    outcome: str = ""

    @classmethod
    def parse(cls, text: str) -> "RunRecord":
        fields = json.loads(text)
        plan = fields.pop("plan", None)
        return cls(**fields, plan=plan and Plan(**plan))


def spell(entry: Beat | RunRecord) -> str:
    return json.dumps(asdict(entry))


def describe_change(before: list[str], now: list[str], slots: int) -> str:
    lost = sorted(slot_of(token) for token in before if token not in now)
    joined = sorted(slot_of(token) for token in now if token not in before and before)
    changes = "".join(f"; {which} {verb}" for verb, which in (("lost", lost), ("joined", joined)) if which)
    return f"DiLoCo has {len(now)} of {slots} replicas: {sorted(map(slot_of, now))}{changes}."


def slot_of(token: str) -> int:
    return int(token.partition(":")[0])


PREFIX = "lightning_dp/elastic/"
_OUTCOME = "lightning_dp/outcome"
_RECORD, _NOTES, _JOB = PREFIX + "record", PREFIX + "notes", PREFIX + "job"
_BLANK = "{}"


def beat_keys(slots: int) -> list[str]:
    return [f"{PREFIX}beat/{slot}" for slot in range(slots)]


class Membership:
    """A replica is alive while its beat changes, so no two hosts' clocks are compared."""

    def __init__(self, line: StoreClient, slots: int, heartbeat_timeout: float) -> None:
        self.line, self.slots = line, slots
        self.record = RunRecord()
        self.beats: dict[str, Beat] = {}
        self.pulsing: set[str] = set()
        """Those whose beats have been seen to change. Another may be left from an earlier job."""
        self.dead: set[str] = set()
        """Known to be by other means, until they beat again."""
        self.now = 0.0
        """Counts only time in which this process ran and the store answered."""
        self._timeout, self._pulse_seconds = heartbeat_timeout, min(heartbeat_timeout / 20, 0.5)
        self._keys = [_RECORD, *beat_keys(slots), _JOB, _NOTES]  # in this order, since reads are not atomic
        self._texts = [""] * len(self._keys)
        self._heard = [0.0] * slots
        self._by_slot = [Beat() for _ in range(slots)]
        self._read_at = self._written_at = time.monotonic()
        self._written = Beat()
        self._prepared: dist.Store | None = None

    def read(self) -> None:
        texts = [value.decode() for value in self.line.call(self._read)]
        now = time.monotonic()
        self.now, self._read_at = self.now + min(now - self._read_at, self._timeout / 8), now
        old, self._texts = self._texts, texts
        if texts[0] != old[0]:
            self.record = RunRecord.parse(texts[0])
        for slot, (text, before) in enumerate(zip(texts[1:-2], old[1:-2], strict=True)):
            if text != before:
                self._by_slot[slot], self._heard[slot] = Beat(**json.loads(text)), self.now
                self.dead.discard(self._by_slot[slot].token)
                if before:
                    self.pulsing.add(self._by_slot[slot].token)
        self.beats = {beat.token: beat for beat in self._by_slot if beat.token}

    def silent(self) -> list[Beat]:
        """Those that count as alive, but have missed a pulse."""
        living = self.living().values()
        return [
            beat for beat in living if self.now - self._heard[slot_of(beat.token)] > 2 * self._pulse_seconds
        ]

    def is_alive(self, token: str) -> bool:
        beat = self.beats.get(token)
        if beat is None or beat.gone or token in self.dead:
            return False
        return self.now - self._heard[slot_of(token)] <= self._timeout

    def living(self) -> dict[str, Beat]:
        return {token: beat for token, beat in self.beats.items() if self.is_alive(token)}

    def write(self, beat: Beat) -> None:
        """News goes out at once, and progress with the next pulse."""
        old, now = self._written, time.monotonic()
        same = replace(beat, pulse=old.pulse, step=old.step, global_step=old.global_step, speed=old.speed)
        if same != old or now - self._written_at > self._pulse_seconds:
            new = replace(beat, pulse=old.pulse + 1)
            self.line.call(lambda store: store.set(self._keys[1 + slot_of(new.token)], spell(new)))
            self._written, self._written_at = new, now

    def amend(self, record: RunRecord) -> None:
        """Unless another replica has been quicker."""
        old = self._texts[0]
        self.line.call(lambda store: store.compare_set(_RECORD, old, spell(record)))

    @property
    def job(self) -> str:
        """The last named job that has claimed the store."""
        return "" if self._texts[-2] == _BLANK else self._texts[-2]

    def claim_for(self, job: str) -> None:
        """Unless another has been quicker."""
        old = self._texts[-2]
        self.line.call(lambda store: store.compare_set(_JOB, old, job))

    def post_notes(self, run: str, notes: Any) -> None:
        self.line.call(lambda store: store.set(_NOTES, json.dumps({run: notes}, default=str)))

    def notes_of(self, run: str) -> Any:
        return json.loads(self._texts[-1] or _BLANK).get(run)

    def tell_launcher(self, outcome: str) -> None:
        """With no outcome, a new run has begun."""
        self.line.call(lambda store: store.set(_OUTCOME, outcome) if outcome else store.delete_key(_OUTCOME))

    def tell_of_ending(self, incarnation: str) -> None:
        """The launcher waits for this process from now on, however long its script goes on."""
        self.line.call(lambda store: store.set(f"lightning_dp/ended/{incarnation}", "1"))

    def _read(self, store: Any) -> list[bytes]:
        if store is not self._prepared:  # a read of a missing key would wait
            for key in self._keys:
                store.compare_set(key, "", _BLANK)
            self._prepared = store
        return store.multi_get(self._keys)


_SECONDS_BETWEEN_LOOKS = 0.5


class LivenessProbe:
    """A port at which a replica only accepts connections and closes them. Without an address it has none."""

    def __init__(self, beat: Beat, address: str | None, seconds: float) -> None:
        self._beat, self._seconds = beat, seconds
        self._listener: socket.socket | None = None
        self._knocking: threading.Thread | None = None
        self._looked_at = 0.0
        if address is not None:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
            self._listener.setblocking(False)
            beat.liveness_probe = [*self._listener.getsockname()[:2]]

    def tend(self) -> None:
        with suppress(OSError):
            while self._listener is not None:
                self._listener.accept()[0].close()

    def knock(self, others: Sequence[Beat], occasion: int) -> None:
        """The beat gets the result."""

        def report(errors: dict[str, OSError]) -> None:
            self._beat.unreachable = list(errors)
            self._beat.knocked = occasion

        self._in_background(others, report)

    def look_after(self, silent: Sequence[Beat], dead: set[str]) -> None:
        """A refusal shows that a process has ended, long before its silence would."""

        def report(errors: dict[str, OSError]) -> None:
            dead.update(token for token, error in errors.items() if isinstance(error, ConnectionRefusedError))

        if silent and time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            self._in_background(silent, report)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _in_background(self, others: Sequence[Beat], report: Callable[[dict[str, OSError]], None]) -> None:
        def try_all() -> None:
            with ThreadPoolExecutor() as pool:
                errors = zip(others, pool.map(self._try, others), strict=True)
                report({other.token: error for other, error in errors if error is not None})

        if self._knocking is None or not self._knocking.is_alive():
            self._knocking = threading.Thread(target=try_all, daemon=True)
            self._knocking.start()

    def _try(self, other: Beat) -> OSError | None:
        try:
            if other.liveness_probe:
                socket.create_connection(
                    (other.liveness_probe[0], other.liveness_probe[1]), self._seconds
                ).close()
        except OSError as error:
            return error
        return None


_SECONDS_FROM_CLAIM_TO_HEARTBEAT = 2.0
_WAY_OUT = (
    "Give each job a `MASTER_PORT` or a `LIGHTNING_DP_STORE` of its own. The running job is not affected."
)


def command_checksum() -> int:
    return zlib.crc32(repr([*map(os.path.basename, sys.argv[:1]), *sys.argv[1:]]).encode())


def named_job(name: str) -> str:
    return f"'{name}'"


def launched_job(process: str) -> str:
    return f"on {socket.gethostname()} under process {process}"


def _is_launcher_alive(job: str) -> bool:
    """A job has no heartbeats between two calls of `fit`."""
    if job.startswith(launched_job("")):
        with suppress(OSError):
            os.kill(int(job.rpartition(" ")[2]), 0)
            return True
    return False


class Admission:
    def __init__(self, membership: Membership, liveness_probe: LivenessProbe, beat: Beat) -> None:
        self.refusal = ""
        self._roll, self._door, self._beat = membership, liveness_probe, beat
        self._is_granted = False
        self._claim = ("", 0.0)
        """The job that the store is claimed for, and when this replica first saw that."""

    def is_granted(self) -> bool:
        """Ask after each read of the store, until it is or there is a `refusal`."""
        if self._is_granted:
            return True
        membership, job = self._roll, self._beat.job
        rivals, reason = self._rivals()
        if any(rival.token in membership.pulsing for rival in rivals):
            self.refusal = f"{reason} {_WAY_OUT}"
        elif job and membership.job != job and _is_launcher_alive(membership.job):
            self.refusal = f"Another job, which is {membership.job}, is using this job's store. {_WAY_OUT}"
        elif rivals:
            self._door.look_after(rivals, membership.dead)
        elif job and membership.job != job:
            self._claim_the_store()
        else:
            self._is_granted = True
        return self._is_granted

    def _rivals(self) -> tuple[list[Beat], str]:
        membership, own, slot = self._roll, self._beat, slot_of(self._beat.token)
        living = list(membership.living().values())
        has_a_name = any(beat.job.startswith("'") for beat in living)  # which all its ranks must then have
        if membership.job != own.job and (own.job or has_a_name):
            other = next((f", which is {beat.job}," for beat in living if beat.job), "")
            return living, f"Another job{other} is using this job's store."
        before = next((beat for beat in membership.beats.values() if slot_of(beat.token) == slot), None)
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
        membership = self._roll
        if self._claim[0] != membership.job:
            self._claim = (membership.job, membership.now)
        may_be_starting = membership.job and all(
            beat.job != membership.job for beat in membership.beats.values()
        )
        if not may_be_starting or membership.now - self._claim[1] > _SECONDS_FROM_CLAIM_TO_HEARTBEAT:
            membership.claim_for(self._beat.job)
