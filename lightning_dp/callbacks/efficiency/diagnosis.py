"""Name the rank that holds the others up, and the phase that holds that rank up."""

from statistics import median_low
from typing import Any

from lightning_dp.callbacks.efficiency.stopwatch import COMMUNICATION, DATA, PHASES
from lightning_dp.callbacks.efficiency.tally import OWN_PHASES, Tally

# A straggler's lead in own work must pass all of these.
_LEAST_SECONDS = 0.002
_LEAST_SHARE_OF_WORK = 0.15
_LEAST_SHARE_OF_STEP = 0.05
_LEAST_STANDARD_ERRORS = 2.5
_LEAST_STEPS = 3

_SLOW_LOADER_SHARE = 0.2
_CAUSES = {
    "data": "its data loader",
    "compute": "forward and backward",
    "optimizer": "the optimizer",
    "other": "hooks, callbacks and logging",
}


def diagnose(tallies: list[Tally]) -> dict[str, Any]:
    """The report's entries on the straggler and the bottleneck, and findings in words."""
    busy = [tally for tally in tallies if tally.busy_steps]
    slowest = max(busy, key=Tally.own_work)
    entries: dict[str, Any] = {"bottleneck": max(PHASES, key=slowest.seconds.__getitem__), "findings": []}
    others = [tally for tally in busy if tally is not slowest]
    if others and (lead := _lead(slowest, others)) is not None:
        cause = max(
            OWN_PHASES, key=lambda p: slowest.own_work((p,)) - median_low(t.own_work((p,)) for t in others)
        )
        entries.update(straggler_rank=slowest.rank, straggler_cause=cause, straggler_seconds=lead)
        entries["findings"].append(
            f"Rank {slowest.rank} is a straggler: its step takes {lead * 1000:.1f} ms more work than the "
            f"others', mostly in {_CAUSES[cause]}."
        )
    if starved := [tally for tally in busy if _has_slow_loader(tally)]:
        worst = max(starved, key=lambda tally: _share(tally, DATA))
        entries["findings"].append(
            f"The data loader is slow on {_spell_ranks(starved, len(tallies))}: it takes up to "
            f"{_share(worst, DATA):.0%} of a step. Give it more workers, or prepare the data beforehand."
        )
    if entries["bottleneck"] == COMMUNICATION:
        entries["findings"].append(
            f"Communication takes {_share(slowest, COMMUNICATION):.0%} of a step even on the slowest rank. "
            "Try a larger batch, accumulation, compression or DiLoCo."
        )
    return entries


def _lead(slowest: Tally, others: list[Tally]) -> float | None:
    """By how many seconds a step `slowest` is behind a typical rank, unless that is small or chance."""
    typical = sorted(others, key=Tally.own_work)[(len(others) - 1) // 2]
    lead = slowest.own_work() - typical.own_work()
    error = (slowest.own_work_error() ** 2 + typical.own_work_error() ** 2) ** 0.5
    least = max(
        _LEAST_SECONDS,
        _LEAST_SHARE_OF_WORK * typical.own_work(),
        _LEAST_SHARE_OF_STEP * slowest.total_seconds / slowest.steps,
        _LEAST_STANDARD_ERRORS * error,
    )
    return lead if lead > least and slowest.busy_steps >= _LEAST_STEPS else None


def _has_slow_loader(tally: Tally) -> bool:
    return _share(tally, DATA) > _SLOW_LOADER_SHARE and tally.own_work((DATA,)) > _LEAST_SECONDS


def _share(tally: Tally, phase: str) -> float:
    return tally.seconds[phase] / tally.total_seconds


def _spell_ranks(some: list[Tally], total: int) -> str:
    if len(some) == total > 1:
        return "every rank"
    listed = ", ".join(str(tally.rank) for tally in some[:8])
    more = f" and {len(some) - 8} more" if len(some) > 8 else ""
    return f"rank{'s' * (len(some) > 1)} {listed}{more}"
