"""All contenders at all world sizes, alive together and taking turns, so that the machine's drift cancels."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from benchmarks.contenders import Contender
from benchmarks.host_cost.model import AdamModule, FullyShardModule, MuonModule
from benchmarks.host_cost.rank import SAVES, RankZero, Start
from benchmarks.settings import Settings
from benchmarks.team import running
from lightning_dp import BucketedDDPStrategy, FSDP2Strategy, ZeROStrategy


class Entrant(NamedTuple):
    strategy: Callable[[int], Strategy]
    module: type[AdamModule] = AdamModule
    holds_shards: bool = True
    saves: bool = True


def _ours(kind: Callable[..., Strategy], **arguments: Any) -> Callable[[int], Strategy]:
    return lambda _: kind(transport="native", state_dict_type="sharded", **arguments)


ENTRANTS = {
    "ldp_ddp": Entrant(_ours(BucketedDDPStrategy), holds_shards=False),
    "ldp_zero1": Entrant(_ours(ZeROStrategy, stage=1)),
    "ldp_zero2": Entrant(_ours(ZeROStrategy, stage=2)),
    "ldp_zero2_muon": Entrant(_ours(ZeROStrategy, stage=2), MuonModule),
    "ldp_zero3": Entrant(_ours(ZeROStrategy, stage=3)),
    "ldp_fsdp2": Entrant(_ours(FSDP2Strategy)),
    # Its save needs real peers.
    "fully_shard": Entrant(
        lambda ranks: ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        FullyShardModule,
        saves=False,
    ),
}


@dataclass
class Result:
    start: Start
    step_seconds: list[float] = field(default_factory=list)
    save_seconds: list[float] = field(default_factory=list)


def measure(names: Sequence[str], sizes: Sequence[int], settings: Settings) -> dict[tuple[str, int], Result]:
    with ExitStack() as stack:
        teams = {}
        for name in names:
            print(f"warming up {name}", file=sys.stderr, flush=True)
            for size in sizes:
                contender = Contender(f"{name} on {size} ranks", "", RankZero(*ENTRANTS[name], size))
                teams[name, size] = stack.enter_context(running(contender, settings, []))
        results = {key: Result(team.first_answers[0]) for key, team in teams.items()}
        for _ in range(settings.rounds):
            for key, team in teams.items():
                results[key].step_seconds += team.turn()
        for _ in range(SAVES):
            for key, team in teams.items():
                results[key].save_seconds += team.turn() if ENTRANTS[key[0]].saves else []
    return results
