"""Lightning's launchers, extended to run each rank under a `Supervisor` and to leave no process behind."""

import atexit
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any

from typing_extensions import override

from lightning_dp._compat.lightning import (
    DDPStrategy,
    MultiProcessingLauncher,
    SubprocessScriptLauncher,
    Trainer,
)
from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint.quantised import load_with_scales
from lightning_dp.comm.root_cause import RootCause
from lightning_dp.engine.quantised.weights import quantised_weights
from lightning_dp.loop.stopping import handle, terminated
from lightning_dp.loop.supervision import refuse_to_save

_PARENT = "LIGHTNING_DP_PARENT_PID"
_EXIT_SECONDS = 10.0

_launcher_pid: int | None = None


class _Supervised:
    """A mixin that runs the launched function under the strategy's `Supervisor`."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if trainer is not None:
            function = partial(_run_rank, trainer, function)
        return super().launch(function, *args, trainer=trainer, **kwargs)  # type: ignore[misc]

    def clean_up_after(self, root_cause: RootCause, rank: int) -> None:
        """End failed processes. Each rank that learns of a failure calls this, on any thread."""


class ScriptLauncher(_Supervised, SubprocessScriptLauncher):
    """Starts the other ranks by running the script again, as `strategy="ddp"` does."""

    survives_rank_death = False
    """Whether to hide the children from Lightning's observer, which kills all ranks when one has died."""
    unobserved: Sequence["subprocess.Popen[bytes]"] = ()

    @override
    def _call_children_scripts(self) -> None:
        with _as_parent():
            super()._call_children_scripts()
        if self.survives_rank_death:
            self.unobserved, self.procs = self.procs, []

    @override
    def kill(self, signum: Any) -> None:
        super().kill(signum)
        for child in self.unobserved:
            child.send_signal(signum)

    @override
    def clean_up_after(self, root_cause: RootCause, rank: int) -> None:
        if self.survives_rank_death:
            return
        silent = root_cause.ranks if root_cause.cause == "silent" else ()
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
    """Starts the ranks by spawning or forking. torch itself ends the others when one has exited."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        patched = None if trainer is None else vars(trainer.lightning_module).get("configure_optimizers")
        if self._start_method != "fork" and isinstance(patched, MethodType):
            raise ValueError(
                f"`start_method={self._start_method!r}` would lose LightningCLI's `optimizer`, and use the "
                "module's own. Use `start_method='popen'`, or choose it in `configure_optimizers`."
            )
        self._is_terminated = False
        try:
            with _as_parent(), ExitStack() as undo:
                handle(signal.SIGTERM, self._pass_on_sigterm, undo)
                return super().launch(function, *args, trainer=trainer, **kwargs)
        except BaseException as error:
            if trainer is not None:
                reason = "this process has only started the ranks, and has none of their progress"
                refuse_to_save(trainer, reason, trainer.strategy._undo)
            ended = getattr(error, "exit_code", None) in (128 + signal.SIGTERM, -signal.SIGTERM)
            if self._is_terminated and ended:
                raise terminated() from None
            raise

    def _pass_on_sigterm(self, *_: Any) -> None:
        """Forward SIGTERM. If this process died of it, torch would interrupt the ranks' saves."""
        if not self.procs:  # they are still starting
            raise SystemExit(128 + signal.SIGTERM)
        self._is_terminated = True
        self.kill(signal.SIGTERM)

    @override
    def _wrapping_function(self, *args: Any, **kwargs: Any) -> None:
        if signal.getsignal(signal.SIGTERM) == self._pass_on_sigterm:  # inherited by a fork
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        super()._wrapping_function(*args, **kwargs)

    @override
    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        """Lightning sends `state_dict()` to the main process, whose model needs it unsharded."""
        with self._strategy._whole_state_dict(trainer):  # type: ignore[attr-defined]
            return super()._collect_rank_zero_results(trainer, results)

    @override
    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        module = trainer.lightning_module
        with ExitStack() as undo:
            if quantised_weights(module):
                load = partial(load_with_scales, module, module.load_state_dict)
                override_on(module, "load_state_dict", load, undo)
                # Lightning's own `map_location` is a function, with which tensor subclasses do not load.
                io = self._strategy.checkpoint_io
                override_on(io, "load_checkpoint", partial(io.load_checkpoint, map_location="cpu"), undo)
            super()._recover_results_in_main_process(worker_output, trainer)


@contextmanager
def _as_parent() -> Iterator[None]:
    """Tell the ranks that start meanwhile which process has started them."""
    global _launcher_pid
    _launcher_pid, before = os.getpid(), os.environ.get(_PARENT)
    os.environ[_PARENT] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[_PARENT]
        os.environ.update({} if before is None else {_PARENT: before})


def launching_process() -> str | None:
    """Return the id of the process that started this host's ranks, if one of these launchers did."""
    return str(os.getpid()) if _launcher_pid == os.getpid() else os.environ.get(_PARENT)


def _run_rank(trainer: Trainer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return trainer.strategy._supervise(trainer, partial(function, *args, **kwargs))  # type: ignore[attr-defined]


def reap(children: list["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, or on a lost mount
            child.wait(_EXIT_SECONDS)


def _kill_parent() -> None:
    """Kill a suspended parent, since Lightning's observer, which would do that, is suspended with it."""
    if os.environ.get(_PARENT) == str(parent := os.getppid()):
        os.kill(parent, getattr(signal, "SIGKILL", signal.SIGTERM))


def check_slots(strategy: DDPStrategy) -> None:
    """Require the Trainer to have the shape that `lightning-dp launch` was given.

    Otherwise ranks would wait for peers that nobody starts, or two would take the same number.
    """
    if "LIGHTNING_DP_NUM_NODES" not in os.environ:
        return
    devices, nodes, size = (
        int(os.environ[name])
        for name in ("LOCAL_WORLD_SIZE", "LIGHTNING_DP_NUM_NODES", "LIGHTNING_DP_REPLICA_SIZE")
    )
    if (strategy.num_processes, strategy.num_nodes) != (devices, nodes):
        raise ValueError(
            f"The Trainer has `devices={strategy.num_processes}, num_nodes={strategy.num_nodes}`, but "
            f"`lightning-dp launch` was given `--replicas {devices // size} --replica-size {size} "
            f"--num-nodes {nodes}`. Change those, or use `Trainer(devices={devices}, num_nodes={nodes})`."
        )
    if size % (own := getattr(strategy, "replica_size", 1)):
        raise ValueError(
            f"The strategy has `replica_size={own}`, but `lightning-dp launch` restarts ranks in groups of "
            f"{size}. Give it `--replica-size {own}`."
        )
