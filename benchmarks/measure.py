"""The two passes: all contenders in turns for time and traffic, then one at a time for resident memory.

Watching a GPU's memory costs nothing, so the first pass does that.
"""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean

from benchmarks.contenders import Contender
from benchmarks.pacer import LEAD_IN_STEPS, WARM_UP_STEPS
from benchmarks.settings import Settings
from benchmarks.team import Team, running
from benchmarks.workload import count_parameters


@dataclass
class Result:
    description: str
    step_seconds: list[float] = field(default_factory=list)  # One a round, of the slowest rank.
    start_seconds: float = 0.0  # Set-up and the warm-up steps.
    model_sizes_sent: float = 0.0  # A step, averaged over ranks.
    peak_bytes_per_parameter: float | None = None  # Of the largest rank.
    final_loss: float = 0.0  # Averaged over ranks.

    def step_ratios(self, other: "Result") -> list[float]:
        """Round by round, so that the machine's drift cancels."""
        return [ours / theirs for ours, theirs in zip(self.step_seconds, other.step_seconds, strict=True)]

    def mean_step_ratio(self, other: "Result") -> float:
        """For a contender that pays in a few steps, which a median would hide."""
        return sum(self.step_seconds) / sum(other.step_seconds)


def measure(contenders: list[Contender], settings: Settings) -> dict[str, Result]:
    results: dict[str, Result] = {}
    for together in [contenders] if settings.in_turns else [[contender] for contender in contenders]:
        results |= take_turns(together, settings)
    if settings.memory and settings.device == "cpu":
        for contender in contenders:
            peak = peak_bytes(contender, settings)
            results[contender.name].peak_bytes_per_parameter = peak / count_parameters(settings)
    return results


def take_turns(contenders: list[Contender], settings: Settings) -> dict[str, Result]:
    results = {contender.name: Result(contender.description) for contender in contenders}
    bursts = [LEAD_IN_STEPS + settings.burst] * settings.rounds
    model_bytes = count_parameters(settings) * (2 if settings.precision == "bf16-true" else 4)
    on_gpu = settings.device == "cuda"
    with ExitStack() as stack:
        teams: dict[str, Team] = {}
        for contender in contenders:
            _progress(f"warming up {contender.name}")
            start = time.perf_counter()
            teams[contender.name] = stack.enter_context(
                running(contender, settings, [WARM_UP_STEPS, *bursts], watch_memory=on_gpu)
            )
            results[contender.name].start_seconds = time.perf_counter() - start
        sent_in_warm_up = {name: _bytes_sent(team) for name, team in teams.items()}

        names = list(teams)
        for number in range(settings.rounds):
            _progress(f"round {number + 1} of {settings.rounds}")
            first = number % len(names)
            for name in names[first:] + names[:first]:
                ranks = teams[name].turn()
                results[name].step_seconds.append(max(rank.step_seconds for rank in ranks))
                results[name].final_loss = fmean(rank.loss for rank in ranks)

        # From drained to drained is whole steps, lead-ins included.
        for name, team in teams.items():
            sent = _bytes_sent(team) - sent_in_warm_up[name]
            results[name].model_sizes_sent = sent / sum(bursts) / model_bytes
            if on_gpu:
                results[name].peak_bytes_per_parameter = _peak_of(team) / count_parameters(settings)
    return results


def _bytes_sent(team: Team) -> float:
    return fmean(rank.bytes_sent for rank in team.count())


def peak_bytes(contender: Contender, settings: Settings) -> int:
    _progress(f"memory of {contender.name}")
    with running(contender, settings, [WARM_UP_STEPS], watch_memory=True) as team:
        return _peak_of(team)


def _peak_of(team: Team) -> int:
    return max(rank.peak_memory or 0 for rank in team.count())


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
