"""python -m tests.programs --count 2000 --seed 1"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.programs import checking
from tests.programs.grammar import draw_programs
from tests.support import process

_AT_A_TIME = 40


def main():
    parser = argparse.ArgumentParser(description="Run generated training programs against one process.")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="how many sets of ranks run side by side")
    parser.add_argument("--shrink", action="store_true", help="reduce each failing program, which is slow")
    arguments = parser.parse_args()
    process.prepare(None)
    programs, tally = draw_programs(arguments.count, arguments.seed), Counter()
    groups = [programs[start : start + _AT_A_TIME] for start in range(0, len(programs), _AT_A_TIME)]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        for group, outcomes in zip(groups, pool.map(checking.outcomes, groups), strict=True):
            for program, outcome in zip(group, outcomes, strict=True):
                tally["fault" if checking.is_fault(outcome) else outcome] += 1
                if checking.is_fault(outcome):
                    print(f"FAULT {checking.shrink(program) if arguments.shrink else program}\n{outcome}\n")
            print(f"{tally.total()} programs: {dict(tally)}", flush=True)
    sys.exit(1 if tally["fault"] else 0)


if __name__ == "__main__":
    main()
