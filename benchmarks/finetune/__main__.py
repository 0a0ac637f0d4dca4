"""Measure the peak memory of `from_pretrained`, and race the fine-tuning example against `fully_shard`."""

import argparse
import sys
from pathlib import Path

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, positive

EXAMPLES = Path(__file__).parents[2] / "examples"
PARTS = ("loading", "steps", "memory")


def run() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--width", type=positive, default=1024, help="of the model that is loaded")
    parser.add_argument("--blocks", type=positive, default=16, help="of the model that is loaded")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one that trains")
    parser.add_argument("--methods", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--checkpointing", action="store_true", help="recompute blocks, in every contender")
    parser.add_argument("--rounds", type=positive, default=Settings.rounds)
    options = parser.parse_args()
    if options.width % 64:
        parser.error("--width must be a multiple of 64")
    prepare(Settings())
    sys.path.insert(0, str(EXAMPLES))
    from benchmarks import machine, report
    from benchmarks.finetune import loading, steps

    print(report.machine_line(machine.describe()))
    if "loading" in options.parts:
        print("\n" + loading.table(Settings(ranks=4, width=options.width, blocks=options.blocks)))
    settings = Settings(rounds=options.rounds, burst=1)
    for method in options.methods:
        recipe = steps.Recipe(options.model, method, EXAMPLES / "orders.jsonl", options.checkpointing)
        for part, table in (("steps", steps.step_table), ("memory", steps.memory_table)):
            if part in options.parts:
                print("\n" + table(recipe, settings), flush=True)


if __name__ == "__main__":
    main(run)
