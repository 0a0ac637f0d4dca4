"""What replicas tell each other through the store, as JSON.

Note [Merges]

Each replica writes a *beat* under the key of its slot. All share one *record*, which changes only by
compare-and-set, so none of them is in charge. Any member may put a *plan* into it. The plan's members then
work out the result, and say in their beats that they hold it. Once all do, any of them *commits* the plan,
and only then does the result count. If one fails first, the plan is withdrawn, and nothing has changed.
"""

import json
from dataclasses import asdict, dataclass, field
from enum import IntEnum, auto
from typing import Any

FINISHED = "finished"
SIGNALLED = "stopped: SIGTERM"
REQUEUED = "stopped: requeue signal"


@dataclass(frozen=True)
class Terms:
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
    door: list[Any] = field(default_factory=list)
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
class Record:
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
    def parse(cls, text: str) -> "Record":
        fields = json.loads(text)
        plan = fields.pop("plan", None)
        return cls(**fields, plan=plan and Plan(**plan))


def spell(entry: Beat | Record) -> str:
    return json.dumps(asdict(entry))


def describe_change(before: list[str], now: list[str], slots: int) -> str:
    lost = sorted(slot_of(token) for token in before if token not in now)
    joined = sorted(slot_of(token) for token in now if token not in before and before)
    changes = "".join(f"; {which} {verb}" for verb, which in (("lost", lost), ("joined", joined)) if which)
    return f"DiLoCo has {len(now)} of {slots} replicas: {sorted(map(slot_of, now))}{changes}."


def slot_of(token: str) -> int:
    return int(token.partition(":")[0])
