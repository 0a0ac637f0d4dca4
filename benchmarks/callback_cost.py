"""Time what `ScalingEfficiency` adds to a step, in one run whose epochs alternate with and without it.

The cost does not grow with the width, and drowns in the noise of a long step. So it is measured on the
reference GPT made narrow, and then also given as a share of the reference step.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import fmean, median, stdev
from typing import Any

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, positive

STRATEGIES = ("ddp", "ldp_ddp", "ldp_zero3", "ldp_diloco")
NARROW, STEPS_AN_EPOCH = 32, 5
_COLUMNS = ["Strategy", "Narrow step, ms", "Added, ms", "Reference step, ms", "Cost", "Target"]


def _train(name: str, pairs: int, steps: int, settings: Settings, rank: int, pacer: Any) -> None:
    """Reports each pair's seconds a step: without the callback, and with it."""
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import StrategyRegistry
    from torch.utils.data import DataLoader

    from benchmarks.lightning_loop import PlainModule, quiet_trainer
    from benchmarks.workload import build_batches
    from lightning_dp import ScalingEfficiency

    turns = [False, *(turn for pair in range(pairs) for turn in [False, True][:: (-1) ** pair])]
    seconds: dict[bool, list[float]] = {False: [], True: []}
    measured: Any = ScalingEfficiency(warmup_steps=0)

    class Alternation(Callback):
        def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
            if turns[trainer.current_epoch]:
                trainer.callbacks = [self, measured]
                measured.on_train_start(trainer, module)
                measured._recorder.steps = steps * len(seconds[True])  # so that it logs as in one long run
            self.start = time.perf_counter()

        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            if trainer.current_epoch:
                seconds[turns[trainer.current_epoch]].append((time.perf_counter() - self.start) / steps)
            measured.teardown(trainer, module, "fit")
            trainer.callbacks = [self]

    trainer = quiet_trainer(settings, StrategyRegistry.get(name), callbacks=[Alternation()])
    trainer.fit_loop.max_epochs = len(turns)
    batches: Any = build_batches(settings, rank, steps)
    trainer.fit(PlainModule(settings), DataLoader(batches, batch_size=None))
    pacer.report(list(zip(seconds[False], seconds[True], strict=True)))


def run() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.callback_cost", description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--pairs", type=positive, default=80, help="of epochs (default: %(default)s)")
    options = parser.parse_args()
    if options.pairs < 2:
        parser.error("--pairs must be at least 2")
    reference = Settings(deadline=300 + options.pairs)
    prepare(reference)
    from benchmarks import machine, report
    from benchmarks.contenders import Contender
    from benchmarks.team import run_once

    def measure(name: str, settings: Settings, pairs: int, steps: int) -> list[tuple[float, float]]:
        return run_once(Contender(name, name, partial(_train, name, pairs, steps)), settings)[0]

    rows = []
    for name in options.strategies:
        narrow = measure(name, replace(reference, width=NARROW), options.pairs, STEPS_AN_EPOCH)
        step = min(without for without, _ in measure(name, reference, 2, 2))
        added = [with_it - without for without, with_it in narrow]
        mean, error = fmean(added), 2 * stdev(added) / len(added) ** 0.5
        rows.append(
            [
                name,
                f"{1000 * median(without for without, _ in narrow):.1f}",
                f"{1000 * mean:.2f} ± {1000 * error:.2f}",
                f"{1000 * step:.0f}",
                f"{mean / step:.2%} ± {error / step:.2%}",
                "under 1%: " + ("met" if (mean + error) / step < 0.01 else "**missed**"),
            ]
        )
    print(report.machine_line(machine.describe()), report.table(_COLUMNS, rows), sep="\n\n")


if __name__ == "__main__":
    main(run)
