"""Programs as plain data, and the Hypothesis strategy that draws them."""

from typing import NamedTuple

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.programs.actions import AFTER_TRAINING, VERBS

BATCHES, EPOCHS = 4, 2
LAYERS = ("blocks.0.0", "blocks.1.0", "blocks.1.2", "blocks.2.2", "head")


class Action(NamedTuple):
    verb: str
    hook: str
    batch: int = 0
    """Counted over the epochs. A hook that runs once, or once in an epoch, ignores the rest of it."""
    layer: str = LAYERS[1]
    alone: bool = False
    """Whether only the program's `lone_rank` does it."""

    @property
    def kind(self):
        return VERBS[self.verb].kind


class Program(NamedTuple):
    actions: tuple = ()
    stage: int | str = 3
    world_size: int = 2
    lone_rank: int = 0
    options: dict = {}  # noqa: RUF012
    """The strategy's arguments."""
    low_thresholds: bool = True
    precision: str = "32-true"
    accumulation: int = 1
    clips: bool = False
    optimizer: str = "adam"
    validates_every: int = 0
    missing_batches: int = 0
    """How many fewer batches the lone rank has in an epoch."""
    second_run: str = ""
    """With "resume" or "fit again", a new Trainer runs the second epoch, under `second_stage`."""
    second_stage: int | str | None = None

    @property
    def stages(self):
        return (self.stage, self.second_stage) if self.second_run else (self.stage,)


def mostly(usual, *others):
    return st.sampled_from([usual] * (len(others) + 1) + list(others))


_STAGES = st.sampled_from((3, "fsdp2", 2, 1, 0, 3, "fsdp2"))
_KINDS = ["read", "write", "broadcast", "write gradient"] * 2 + sorted({v.kind for v in VERBS.values()})


@st.composite
def actions(draw):
    kind = draw(st.sampled_from(_KINDS))
    name = draw(st.sampled_from([name for name, verb in VERBS.items() if verb.kind == kind]))
    # Most lone writes end in an error, after which a program shows nothing more.
    alone = st.booleans() if kind in ("read", "skip", "raise") else st.sampled_from([False] * 4 + [True])
    return Action(
        name,
        draw(st.sampled_from(VERBS[name].hooks)),
        draw(st.integers(0, BATCHES * EPOCHS - 1)),
        draw(st.sampled_from(LAYERS)),
        VERBS[name].may_be_alone and draw(alone),
    )


@st.composite
def strategy_options(draw, stage):
    choices = {"transport": mostly("poison", "native", "p2p", "shared_memory")}
    if stage != 0:
        choices["state_dict_type"] = mostly("full", "sharded")
    if stage in (3, "fsdp2"):
        choices["unshard_after_run"] = st.booleans()
    if stage == "fsdp2":
        choices["sharding_strategy"] = mostly("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
    else:
        choices |= {"bucket_cap_mb": mostly(1 / 1024, 1 / 256, 25), "overlap": mostly(True, False)}
    if stage in (1, 2, 3):
        choices["offload_optimizer"] = mostly(None, "cpu", "nvme")
    if stage == 3:
        choices["offload_parameters"] = mostly(None, "cpu", "nvme")
        choices["persistence_threshold"] = mostly(16, 0, 100)
    return draw(st.fixed_dictionaries(choices))


@st.composite
def programs(draw):
    stage, world_size = draw(_STAGES), draw(mostly(2, 3))
    chosen, accumulation = draw(st.lists(actions(), min_size=2, max_size=6)), draw(mostly(1, 2, 3))
    if any(action.verb == "fail_in_backward" and action.alone for action in chosen):
        accumulation = 1  # one process cannot drop what a single rank has accumulated
    # A second run starts from rank 0's model, as under stock DDP, so another's late write would be lost.
    writes_late = any(a.alone and a.kind == "write" and a.hook in AFTER_TRAINING for a in chosen)
    second_run = draw(mostly("", "resume", "fit again"))
    return Program(
        actions=tuple(chosen),
        stage=stage,
        world_size=world_size,
        lone_rank=0 if writes_late and second_run else draw(st.integers(0, world_size - 1)),
        options=draw(strategy_options(stage)),
        low_thresholds=draw(mostly(True, False)),
        precision=draw(mostly("32-true", "64-true", "bf16-mixed", "bf16-true")),
        accumulation=accumulation,
        clips=draw(mostly(False, True)),
        optimizer=draw(mostly("adam", "sgd", "per tensor", "coupled")),
        validates_every=draw(mostly(0, 2, BATCHES)),
        missing_batches=draw(st.sampled_from([0, 0, 0, 0, 1, 2])),
        second_run=second_run,
        second_stage=draw(st.none() | _STAGES),
    )


def draw_programs(count, from_seed):
    """Hypothesis follows an example with near copies of it, so only some of those that it makes are kept."""
    spacing, drawn = 8, []

    @seed(from_seed)
    @settings(
        max_examples=spacing * (count + 1),
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def collect(program):
        drawn.append(program)

    collect()
    return drawn[spacing::spacing]
