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
from functools import partial
from importlib import import_module
from pathlib import Path

from lightning_dp._namespaces import FIRST, SECOND, namespace_of
from lightning_dp._namespaces.hooks import after_import
from lightning_dp.cli.scale.causes import note_cause, note_error
from lightning_dp.cli.scale.inputs import model_class_path
from lightning_dp.cli.scale.job import Job
from lightning_dp.cli.scale.takeover import take_over


def main(job_file: str, lifeline: str | None = None) -> None:
    job = Job(**json.loads(Path(job_file).read_text()))
    if lifeline is not None:
        threading.Thread(target=_end_with_the_command, args=(int(lifeline),), daemon=True).start()
    other_ranks = [sys.executable, "-m", "lightning_dp.cli.scale.rank", job_file]
    take_over(FIRST, job, other_ranks)
    # Importing it for all would add to their memory, and it may be of a version that does not load.
    after_import(SECOND, partial(take_over, SECOND, job, other_ranks))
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


def _run_script(job: Job) -> None:
    sys.argv = [job.script or "lightning-dp", *job.arguments]
    if job.script is None:
        model_class = pydoc.locate(str(model_class_path(job.arguments)))
        import_module(f"{namespace_of(model_class)}.cli").LightningCLI()
    elif job.is_module:
        runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(job.script).resolve().parent)
        runpy.run_path(os.path.abspath(job.script), run_name="__main__")


def _end_with_the_command(lifeline: int) -> None:
    """The pipe closes even if the command is killed outright."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
