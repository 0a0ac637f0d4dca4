"""Why a run has failed: what its ranks note down, or else what its exit code and its log say."""

import re
import signal
from contextlib import suppress
from pathlib import Path

from torch.multiprocessing import ProcessRaisedException

from lightning_dp.cli.scale.job import Job

_LONGEST_CAUSE = 500
_AFTER_TRACEBACK = re.compile(r"\n  File .*(?:\n  +.*)*\n")


class RunError(Exception):
    """Says in one line why a run has no result."""

    def __init__(self, cause: str) -> None:
        line = " ".join(re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", cause).split()).removeprefix("error: ")
        super().__init__(line if len(line) <= _LONGEST_CAUSE else line[:_LONGEST_CAUSE] + "...")


def note_error(job: Job, error: BaseException) -> None:
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, ProcessRaisedException):  # it holds the whole traceback of a spawned rank
        cause = _AFTER_TRACEBACK.split(str(error))[-1]
    note_cause(job, cause)


def note_cause(job: Job, cause: str) -> None:
    """The first rank to fail has the cause. The others only notice that it is gone."""
    with suppress(FileExistsError), job.cause_file.open("x", encoding="utf-8", errors="replace") as file:
        file.write(cause)


def guess_cause(code: int | None, log: Path, timeout: float) -> str:
    if code is None:
        return f"Timed out after {timeout:g} s. If the run is only slow, raise --timeout."
    if code == 0:
        return "The script took no training step."
    text = log.read_text(encoding="utf-8", errors="replace").rstrip()
    if complaints := list(re.finditer(r"^(\S+: )?error: ", text, re.MULTILINE)):
        return text[complaints[-1].end() :]
    if raised := _AFTER_TRACEBACK.split(text)[1:]:
        return raised[-1].partition("\n")[0]
    if code == -signal.SIGKILL:
        return "A rank was killed or died without a message, perhaps for lack of memory."
    if code < 0:
        return f"Rank 0 died of a signal: {signal.strsignal(-code)}."
    return f"Exit code {code}: {''.join(text.splitlines()[-1:])}"
