"""python -m tests.optimizer_sweep [NAME...]"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.optimizer_sweep import catalogue, checking
from tests.support import process

STRATEGIES = {2: "ZeRO-2", 3: "ZeRO-3", "fsdp2": "FSDP2"}


def main():
    parser = argparse.ArgumentParser(description="Train, save and resume with every optimizer.")
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--jobs", type=int, default=2, help="how many sets of ranks run side by side")
    arguments = parser.parse_args()
    process.prepare(None)
    known, tallies = catalogue.optimizers(), {strategy: Counter() for strategy in STRATEGIES}
    names = arguments.names or list(known)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(partial(checking.outcomes, strategies=list(STRATEGIES)), [known[n] for n in names])
        for name, outcomes in zip(names, results, strict=True):
            for strategy, outcome in outcomes.items():
                tallies[strategy][outcome if outcome in ("sharded", "unsharded", "invalid") else "fault"] += 1
                print(f"{name} under {STRATEGIES[strategy]}: {outcome}", flush=True)
    for strategy, tally in tallies.items():
        print(f"{STRATEGIES[strategy]}: {dict(tally)}")
    sys.exit(any(tally["fault"] for tally in tallies.values()))


if __name__ == "__main__":
    main()
