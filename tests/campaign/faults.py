"""What can go wrong, drawn from a seed: a job, a kind of fault, and the moment at which it strikes."""

import random
from typing import NamedTuple

EPOCHS, BATCHES = 3, 4
STEPS = EPOCHS * BATCHES
STRATEGIES = (
    *("ddp", "zero1", "zero2", "zero3", "zero2_cpu", "zero3_nvme", "fsdp2"),
    *("diloco", "async", "elastic"),
)
NOT_EXACT = ("async", "elastic")
KINDS = (
    *("kill", "killed worker", "freeze", "exception", "sigterm", "sigterm to all", "sigusr1"),
    *("partition", "full disk", "damaged file"),
)
NEEDS_NAMESPACES = ("partition", "full disk")
DAMAGES = ("flip a bit", "cut short", "remove", "older version")
# Each place, and how often a rank comes there at least in a run of two epochs.
_PLACES = {"batch": 8, "forward": 8, "backward": 8, "step": 6, "validation": 4, "epoch end": 2, "saving": 4}
_ONCE = ("set-up", "training start", "training end")


class Job(NamedTuple):
    strategy: str = "ddp"
    workers: str = "none"
    """Or "plain" or "persistent"."""
    world_size: int = 2
    state_dict_type: str = "full"
    async_save: bool = False
    save_last: bool | str = True


class Fault(NamedTuple):
    job: Job
    kind: str
    victim: int = 0
    place: str = "backward"
    visit: int = 1
    delay: float = 0.0
    """Seconds from that visit to the fault, which then strikes from another thread."""
    in_resume: bool = False
    """Whether it strikes a run that has resumed after the first epoch."""
    seed: int = 0


def draw_faults(seed, kinds=KINDS):
    generator = random.Random(seed)
    while True:
        yield _draw(generator, kinds)


def _draw(generator, kinds):
    choose = generator.choice
    kind = choose(kinds)
    job = Job(
        choose(STRATEGIES),
        choose(
            ("plain", "persistent") if kind == "killed worker" else ("none",) * 3 + ("plain", "persistent")
        ),
        choose((2, 2, 2, 3)),
        choose(("full", "sharded")),
        choose((False, False, True)),
        choose((True, "link")),
    )
    in_resume = generator.random() < 0.35
    places = [*_PLACES, "saving", "saving", *_ONCE, *["loading"] * 3 * in_resume]
    place = choose(["batch", "forward", "backward"] if kind == "killed worker" else places)
    writes_alone = job.state_dict_type == "full" or job.strategy == "elastic"
    victim = 0 if place == "saving" and writes_alone else generator.randrange(job.world_size)
    delay = 0.0 if kind == "exception" else choose((0.0, round(generator.uniform(0, 0.03), 4)))
    visit = generator.randint(1, _PLACES.get(place, 1))
    return Fault(job, kind, victim, place, visit, delay, in_resume, generator.randrange(2**30))
