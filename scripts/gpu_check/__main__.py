"""Run the GPU tests and benchmarks in stages, go on past failures, and write report.md and log.txt."""

import argparse
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from scripts.gpu_check import probe, processes
from scripts.gpu_check.probe import Machine
from scripts.gpu_check.processes import GRACE_SECONDS, Outcome
from scripts.gpu_check.stages import STAGES, Stage, excerpt

_STAGE_SECONDS = 450
_PROBE_SECONDS = 90
_LEAST_SECONDS = 20  # worth starting a command for


class Check:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder = folder
        self._end = time.monotonic() + seconds - GRACE_SECONDS
        self._environment = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200"}
        self.passed = True

    def report(self, *paragraphs: str) -> None:
        """At once, so that a run which is cut off leaves what it has found."""
        text = "".join(f"{paragraph}\n\n" for paragraph in paragraphs)
        print(text, end="", flush=True)
        self._append("report.md", text)

    def find_machine(self, most_ranks: int) -> tuple[Machine, int]:
        """And how many ranks NCCL can run on it."""
        for ranks in range(most_ranks, 0, -1):
            with tempfile.TemporaryDirectory() as folder:
                rest = [str(ranks), Path(folder, "store").as_uri()]
                commands = [[sys.executable, "-m", probe.__name__, str(rank), *rest] for rank in range(ranks)]
                outcomes = self._run(commands, _PROBE_SECONDS)
            if all(outcome.status == 0 for outcome in outcomes):
                facts = outcomes[0].output.partition(probe.PREFIX)[2].splitlines()[0]
                self._environment |= {"GPU_TEST_RANKS": "1"} if ranks == 1 else {}
                return Machine(**json.loads(facts)), ranks
            causes = [(o.errors.strip() or "It hung.").splitlines()[-1] for o in outcomes if o.status != 0]
            self.report(f"A trial job of {_spell(ranks)} over NCCL failed:", excerpt("\n".join(causes)))
        sys.exit(1)

    def run_stage(self, name: str, stage: Stage, machine: Machine, ranks: int) -> None:
        start, summaries, statuses = time.monotonic(), [], []
        end = min(self._end, start + _STAGE_SECONDS)
        for index, part in enumerate(stage.parts):
            if (left := end - time.monotonic()) < _LEAST_SECONDS:
                break
            share = max(left / (len(stage.parts) - index), _LEAST_SECONDS)  # so that a hang stops no other
            (outcome,) = self._run([part.command(machine, ranks)], share)
            statuses.append(outcome.status)
            summaries.append(part.summary(outcome))
        if any(statuses):
            verdict = "FAILED"
        elif statuses == [0] * len(stage.parts):
            verdict = "passed"
        else:
            verdict = "OUT OF TIME" if statuses else "NOT RUN, for lack of time"
        self.passed &= verdict == "passed"
        seconds = time.monotonic() - start
        self.report(
            f"## {name}: {verdict}", f"It covers {stage.purpose}, and took {seconds:.0f} s.", *summaries
        )

    def _run(self, commands: list[list[str]], seconds: float) -> list[Outcome]:
        outcomes = processes.run(commands, seconds, self._environment)
        for command, outcome in zip(commands, outcomes, strict=True):
            self._append("log.txt", f"$ {' '.join(command)}\n{outcome.output}{outcome.errors}\n")
        return outcomes

    def _append(self, name: str, text: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(text)


def _spell(ranks: int) -> str:
    return "two ranks" if ranks == 2 else "one rank"


def _placement(machine: Machine, ranks: int) -> str:
    if ranks == 1:
        return "Everything runs on ONE RANK, so nothing is communicated. Tests that need more are skipped."
    if machine.gpus < ranks:
        return "Ranks share the GPU, and NCCL takes them for separate hosts. That shows no real link's speed."
    return "Ranks have their own GPUs, except in tests with more ranks than GPUs."


def _parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:17}{stage.purpose}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="scripts/gpu-check",
        description=__doc__,
        epilog=f"stages, each ended within 8 minutes:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="where to write; a later run adds to the files")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all, in the order below")
    parser.add_argument("--minutes", type=float, default=80, help="end within this time in all")
    parser.add_argument("--ranks", type=int, choices=[1, 2], default=2, help="1 skips the trial of two")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"unknown stage {', '.join(unknown)}; choose from {', '.join(STAGES)}")
    if not options.minutes > 0:
        parser.error("--minutes must be positive")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.folder}: {error.strerror}")
    return options


def main() -> None:
    options = _parse()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which ends the commands too
    check = Check(options.folder, 60 * options.minutes)
    check.report(f"# GPU check, {time.strftime('%Y-%m-%d %H:%M')}")
    machine, ranks = check.find_machine(options.ranks)
    check.report(
        f"{machine.description}."
        + " The GPU is SIMULATED, so times and memory mean nothing." * machine.simulated,
        _placement(machine, ranks),
        f"What needs a missing package is skipped. Missing: {', '.join(machine.missing) or 'none'}.",
    )
    for name in options.stages or STAGES:
        check.run_stage(name, STAGES[name], machine, ranks)
    sys.exit(0 if check.passed else 1)


if __name__ == "__main__":
    main()
