"""Lightning's launchers, which here run each rank under supervision and leave no process behind."""

import atexit
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

from typing_extensions import override

from lightning_dp.comm.verdict import Verdict
from lightning_dp.strategies._lightning import MultiProcessingLauncher, SubprocessScriptLauncher, Trainer
from lightning_dp.strategies.supervision import refuse_to_save

_PARENT = "LIGHTNING_DP_PARENT_PID"
_EXIT_SECONDS = 10.0


class _Supervised:
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if trainer is not None:
            function = partial(_run_rank, trainer, function)
        return super().launch(function, *args, trainer=trainer, **kwargs)  # type: ignore[misc]

    def clean_up_after(self, verdict: Verdict, rank: int) -> None:
        """Called in each rank that learns of a failure, on any thread."""


class ScriptLauncher(_Supervised, SubprocessScriptLauncher):
    spares_survivors = False
    """If so, Lightning's observer gets no children, since it kills all ranks when one has died."""
    unobserved: Sequence["subprocess.Popen[bytes]"] = ()

    @override
    def _call_children_scripts(self) -> None:
        os.environ[_PARENT] = str(os.getpid())
        super()._call_children_scripts()
        if self.spares_survivors:
            self.unobserved, self.procs = self.procs, []

    @override
    def kill(self, signum: Any) -> None:
        super().kill(signum)
        for child in self.unobserved:
            child.send_signal(signum)

    @override
    def clean_up_after(self, verdict: Verdict, rank: int) -> None:
        if self.spares_survivors:
            return
        silent = verdict.ranks if verdict.cause == "silent" else ()
        # Lightning's observer shares this list, and would kill this rank before it has said what happened.
        children, self.procs[:] = list(self.procs), []
        for child_rank, child in enumerate(children, rank + 1):
            if child_rank in silent:
                child.kill()
        if children:
            atexit.register(reap, children)
        elif rank - self.cluster_environment.local_rank() in silent:
            atexit.register(_kill_parent)


class ProcessLauncher(_Supervised, MultiProcessingLauncher):
    """torch itself ends the other ranks when one has exited."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        patched = None if trainer is None else vars(trainer.lightning_module).get("configure_optimizers")
        if self._start_method != "fork" and isinstance(patched, MethodType):
            raise ValueError(
                f"`start_method={self._start_method!r}` would lose LightningCLI's `optimizer`, and use the "
                "module's own. Use `start_method='popen'`, or choose it in `configure_optimizers`."
            )
        try:
            return super().launch(function, *args, trainer=trainer, **kwargs)
        except BaseException:
            if trainer is not None:
                reason = "this process has only started the ranks, and has none of their progress"
                refuse_to_save(trainer, reason, trainer.strategy._undo)
            raise


def _run_rank(trainer: Trainer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return trainer.strategy._supervise(trainer, partial(function, *args, **kwargs))  # type: ignore[attr-defined]


def reap(children: list["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()
        child.wait()


def _kill_parent() -> None:
    """As Lightning's observer would, were it not suspended with the rest of that process."""
    if os.environ.get(_PARENT) == str(parent := os.getppid()):
        os.kill(parent, getattr(signal, "SIGKILL", signal.SIGTERM))
