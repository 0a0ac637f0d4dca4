"""Run the user's script as one rank of a job: `python -m lightning_dp.cli.scale.rank JOB.json`.

The script gets its own arguments only. The job's settings go straight into the Trainer that it builds.
"""

import json
import os
import pydoc
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_dp.cli.scale.causes import note_cause, note_error
from lightning_dp.cli.scale.inputs import model_class_path
from lightning_dp.cli.scale.job import Job
from lightning_dp.cli.scale.takeover import FIRST, SECOND, take_over


def main(job_file: str, lifeline: str | None = None) -> None:
    job = Job(**json.loads(Path(job_file).read_text()))
    if lifeline is not None:
        threading.Thread(target=_end_with_the_command, args=(int(lifeline),), daemon=True).start()
    other_ranks = [sys.executable, "-m", "lightning_dp.cli.scale.rank", job_file]
    take_over(FIRST, job, other_ranks)
    if SECOND in sys.modules:
        take_over(SECOND, job, other_ranks)
    else:  # importing it for all would add to their memory, and it may be of a version that does not load
        sys.meta_path.insert(0, _AfterImport(SECOND, partial(take_over, SECOND, job, other_ranks)))
    try:
        _run_script(job)
    except SystemExit as request:
        if isinstance(request.code, str):
            note_cause(job, request.code)
        raise
    except BaseException as error:
        note_error(job, error)
        raise
    note_cause(job, "The script ended without calling `Trainer.fit`.")


class _AfterImport:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        finders = [finder for finder in sys.meta_path if finder is not self and name == self._name]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        load(module)
        self._then()


def _run_script(job: Job) -> None:
    sys.argv = [job.script or "lightning-dp", *job.arguments]
    if job.script is None:
        import_module(f"{_namespace_of_model(job)}.cli").LightningCLI()
    elif job.is_module:
        runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(job.script).resolve().parent)
        runpy.run_path(os.path.abspath(job.script), run_name="__main__")


def _namespace_of_model(job: Job) -> str:
    model = pydoc.locate(str(model_class_path(job.arguments)))
    is_second = any(base.__module__.startswith(f"{SECOND}.") for base in getattr(model, "__mro__", ()))
    return SECOND if is_second else FIRST


def _end_with_the_command(lifeline: int) -> None:
    """The pipe closes even if the command is killed outright."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
