"""python -m tests.campaign --count 1000 --seed 1"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from tests.campaign import checking
from tests.campaign.faults import KINDS, NEEDS_NAMESPACES, draw_faults
from tests.campaign.running import may_create_namespaces
from tests.support import process


def main():
    parser = argparse.ArgumentParser(description="Strike training jobs with faults, and resume them.")
    parser.add_argument("--count", type=int, default=1000, help="of faults that strike")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3, help="how many run side by side")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    if set(arguments.kinds) & set(NEEDS_NAMESPACES) and not may_create_namespaces():
        parser.error(f"{NEEDS_NAMESPACES} need iproute2 and the right to create namespaces. See --kinds.")
    process.prepare(None)
    faults, tally, under_way = draw_faults(arguments.seed, arguments.kinds), Counter(), {}
    with (
        tempfile.TemporaryDirectory() as references,
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool,
    ):
        while tally.total() < arguments.count:
            while len(under_way) < min(arguments.jobs, arguments.count - tally.total()):
                fault = next(faults)
                under_way[pool.submit(checking.outcome, fault, Path(references))] = fault
            for future in wait(under_way, return_when=FIRST_COMPLETED).done:
                fault, outcome = under_way.pop(future), future.result()
                if outcome not in checking.GOOD:
                    print(f"MISHANDLED {fault}\n{outcome}\n", flush=True)
                if outcome != "not reached":
                    tally[fault.kind, outcome if outcome in checking.GOOD else "mishandled"] += 1
                    if tally.total() % 20 == 0:
                        print(f"{tally.total()} faults", flush=True)
    columns = (*checking.GOOD[:3], "mishandled")
    print(f"| Fault | {' | '.join(columns)} |")
    for kind in arguments.kinds:
        print(f"| {kind} | {' | '.join(str(tally[kind, column]) for column in columns)} |")
    sys.exit(any(outcome == "mishandled" for _, outcome in +tally))


if __name__ == "__main__":
    main()
