"""One run on the cluster, with or without faults, and the checks that it must pass."""

import multiprocessing
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.settings import BenchmarkError
from benchmarks.soak.faults import Faults
from benchmarks.soak.hosts import cluster
from benchmarks.soak.journal import Journal
from benchmarks.soak.recipe import MIN_REPLICAS, Recipe
from benchmarks.soak.training import TOKENS_A_BATCH, train

_STEPS_A_LINE = 200
_TOO_SHORT = "the run ended before all faults had come and gone, so it needs more --steps"


@dataclass(frozen=True)
class Result:
    steps: int
    tokens_computed: int
    tokens_merged: int
    merges: int
    survivors: int
    loss: float


def run_once(recipe: Recipe, with_faults: bool, folder: Path) -> Result:
    name = "faults" if with_faults else "calm"
    journal, log, began = Journal(folder / f"{name}.jsonl"), folder / f"{name}.log", time.monotonic()

    def tell(news: str) -> None:
        print(f"{name}, {time.monotonic() - began:3.0f} s, step {journal.step:4}: {news}", file=sys.stderr)

    def require(condition: object, otherwise: str) -> None:
        if not condition:
            raise BenchmarkError(f"{otherwise}; see {log}")

    faults, brake = Faults(recipe, journal, tell) if with_faults else None, multiprocessing.RawValue("b")
    script, lines = partial(train, recipe, journal.path, brake), 0
    with cluster(script, recipe.kills + 10, log) as launchers:
        while any(launcher.is_alive() for launcher in launchers):
            time.sleep(0.05)
            journal.read()
            idle = time.monotonic() - journal.last_progress
            require(
                idle < recipe.hang_seconds, f"a hang: nothing since step {journal.step}, {idle:.0f} s ago"
            )
            if faults is not None and not faults.are_done:
                require(journal.step < recipe.steps, _TOO_SHORT)
                faults.advance()
                brake.value = faults.are_behind
            if journal.step // _STEPS_A_LINE > lines:
                lines += 1
                tell(f"{len(journal.members())} replicas are training")
        statuses = [launcher.exitcode for launcher in launchers]
    journal.read()
    require(not any(statuses), f"the store and the launchers exited with {statuses}")
    require(journal.step == recipe.steps, f"the run ended at step {journal.step}")
    require(faults is None or faults.are_done, _TOO_SHORT)
    require(len(journal.results) >= MIN_REPLICAS, f"only {len(journal.results)} replicas finished")
    require(len({result["weights"] for result in journal.results}) == 1, "the survivors' weights differ")
    split = [number for number, checksums in journal.checksums.items() if len(checksums) > 1]
    require(not split, f"the replicas held different global weights after merges {split}")
    tell("finished")
    return Result(
        recipe.steps,
        journal.batches_computed * TOKENS_A_BATCH,
        sum(journal.merged.values()) * TOKENS_A_BATCH,
        len(journal.merged),
        len(journal.results),
        journal.results[0]["loss"],
    )
