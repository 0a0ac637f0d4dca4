"""Find the first cause of a failure in what the ranks say about themselves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

SILENCE_SECONDS = 3.0
"""A process that has not answered by then is taken to be stopped."""
_GRACE_SECONDS = 5.0  # for the others to raise the same error, which leaves the groups usable
_SETTLING_SECONDS = 0.5  # for ranks that are unwinding from an error to report it

State = Literal["raised", "died", "cut off", "waiting", "busy", "finished"]


class Report(NamedTuple):
    state: State
    """"cut off" has had an error from a collective; "waiting" is in one; "finished" has left its run."""
    progress: Sequence[int] = ()
    """Counts of runs, meetings and collectives, which are equal on ranks that are at the same place."""
    summary: str = ""
    stack: str = ""


class Verdict(NamedTuple):
    cause: Literal["all raised", "raised", "died", "silent", "stuck", "finished", "deadlock"]
    ranks: Sequence[int] = ()
    text: str = ""

    @property
    def is_fatal(self) -> bool:
        """Ranks that all raise at the same place are still in step."""
        return self.cause != "all raised"


def judge(reports: Mapping[int, Report], ranks: Sequence[int], age: float) -> Verdict | None:
    """None if it is too early to say. `reports` has failures in the order in which they became known."""

    def in_state(*states: State) -> list[int]:
        return [rank for rank, report in reports.items() if report.state in states]

    if failed := in_state("raised", "died"):
        return _judge_failure(failed[0], reports, len(ranks), age)
    if silent := [rank for rank in ranks if rank not in reports]:
        return stopped(silent) if age > SILENCE_SECONDS else None
    if have_left := in_state("finished"):
        return finished(have_left)
    if age < _SETTLING_SECONDS:
        return None
    if busy := sorted(in_state("busy")):
        rear = min(list(reports[rank].progress) for rank in busy)
        stuck = [rank for rank in busy if list(reports[rank].progress) == rear]
        text = f"{_spell(stuck)} did not join the others within the timeout. Rank {stuck[0]} was here:"
        return Verdict("stuck", stuck, f"{text}\n{reports[stuck[0]].stack}")
    places: dict[str, list[int]] = {}
    for rank in ranks:
        places.setdefault(reports[rank].summary, []).append(rank)
    lines = "".join(f"\n  {_spell(there)}: {place}" for place, there in places.items())
    return Verdict("deadlock", (), f"The ranks are in different collectives, or the network failed.{lines}")


def stopped(ranks: Sequence[int]) -> Verdict:
    text = f"{_spell(ranks)} stopped responding: the process is suspended, or its host is unreachable."
    return Verdict("silent", ranks, text)


def finished(ranks: Sequence[int]) -> Verdict:
    text = f"{_spell(ranks)} had left the run, while the others were waiting in a collective."
    return Verdict("finished", ranks, text)


def died(rank: int) -> Verdict:
    text = f"Rank {rank} ended without raising an error: it was killed (out of memory?) or it crashed."
    return Verdict("died", [rank], text)


def _judge_failure(rank: int, reports: Mapping[int, Report], size: int, age: float) -> Verdict | None:
    first = reports[rank]
    if first.state == "died":
        return died(rank)
    alike = [r for r in reports.values() if r.state == "raised" and list(r.progress) == list(first.progress)]
    if len(alike) == size:
        return Verdict("all raised")
    if age < _GRACE_SECONDS and all(_may_follow(report, first) for report in reports.values()):
        return None
    return Verdict("raised", [rank], f"Rank {rank} raised {first.summary}\nIts traceback:\n{first.stack}")


def _may_follow(report: Report, first: Report) -> bool:
    if report.state == "raised":
        return list(report.progress) == list(first.progress)
    return report.state in ("busy", "waiting") and list(report.progress) <= list(first.progress)


def _spell(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"Rank {ordered[0]}" if len(ordered) == 1 else f"Ranks {ordered}"
