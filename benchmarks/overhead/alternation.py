"""One run whose steps alternate between the strategy as it is and a *bare* one that assumes agreement."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from unittest.mock import patch

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import StrategyRegistry
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.contenders import Contender
from benchmarks.lightning_loop import PlainModule, quiet_trainer
from benchmarks.pacer import WARM_UP_STEPS, Pacer
from benchmarks.settings import Settings
from benchmarks.team import run_once
from benchmarks.workload import build_batches
from lightning_dp.comm.control import CachedSchedule, Request
from lightning_dp.loop.lockstep import keep_in_step

_HOST_READS = ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__")
_ALWAYS_ON_THE_CPU = ("lightning_dp.comm.control", "lightning_dp.comm.messages")


@dataclass
class Findings:
    steps: list[float] = field(default_factory=list)
    bare_steps: list[float] = field(default_factory=list)
    exchange_seconds: list[Any] = field(default_factory=list)
    """For each step: a rank's time in each exchange or, once merged, the sum of the shortest."""
    exchanges: int = 0
    device_reads: int = 0


def measure(name: str, settings: Settings, pairs: int) -> Findings:
    ranks: list[Findings] = run_once(Contender(name, name, partial(_train, name, pairs)), settings)
    # The rank that comes last waits for nobody, so its time is what the exchange adds.
    by_step = zip(*(rank.exchange_seconds for rank in ranks), strict=True)
    return Findings(
        steps=ranks[0].steps,
        bare_steps=ranks[0].bare_steps,
        exchange_seconds=[sum(map(min, zip(*step, strict=True))) for step in by_step],
        exchanges=len(ranks[0].exchange_seconds[-1]),
        device_reads=max(rank.device_reads for rank in ranks),
    )


def _train(name: str, pairs: int, settings: Settings, rank: int, pacer: Pacer) -> None:
    entry = StrategyRegistry[name]
    strategy = entry["strategy"](**entry["init_params"], transport=settings.transport)
    strategy._keep_in_step = lambda _: None  # the callback does, for the steps that are not bare
    alternation = _Alternation(pairs)
    batches = build_batches(settings, rank, len(alternation.modes))
    trainer = quiet_trainer(settings, strategy, callbacks=[alternation])
    trainer.fit(PlainModule(settings), DataLoader(cast(Any, batches), batch_size=None))
    pacer.report(alternation.findings)


class _Alternation(Callback):
    def __init__(self, pairs: int) -> None:
        self.findings = Findings()
        timed = [mode for pair in range(pairs) for mode in [self._full, self._bare][:: (-1) ** pair]]
        self.modes = [*[self._untimed] * WARM_UP_STEPS, *timed, self._counting_reads, self._untimed]
        self._remaining = iter(self.modes)
        self._mode = ExitStack()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._trainer, self._control = trainer, cast(Any, trainer.strategy)._control
        loop = trainer.fit_loop.epoch_loop
        end_iteration = loop.on_iteration_done

        def switch() -> None:
            end_iteration()
            self._mode.close()
            if (mode := next(self._remaining, None)) is not None:
                self._mode.enter_context(mode())

        cast(Any, loop).on_iteration_done = switch
        self._mode.enter_context(next(self._remaining)())

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        with ExitStack() as undo:
            keep_in_step(self._trainer, self._control, False, undo)
            yield

    @contextmanager
    def _full(self) -> Iterator[None]:
        seconds: list[float] = []

        def timed(exchange: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with _stopwatch(seconds):
                return exchange(*args, **kwargs)

        timers = {
            name: partial(timed, getattr(self._control, name)) for name in ("_exchange_rows", "maximum")
        }
        with self._untimed(), patch.multiple(self._control, **timers), _stopwatch(self.findings.steps):
            yield
        self.findings.exchange_seconds.append(seconds)

    @contextmanager
    def _bare(self) -> Iterator[None]:
        def negotiate(
            _: object, subject: int = 0, detail: int = 0, *_instead: Any, **_kind: Any
        ) -> list[Request]:
            return [Request(range(self._control.world_size), subject, detail)]

        stubs: dict[str, Any] = {
            "negotiate": negotiate,
            "negotiate_cached": negotiate,
            "maximum": list,
            "schedule": CachedSchedule(int),
        }
        with patch.multiple(self._control, **stubs), _stopwatch(self.findings.bare_steps):
            yield

    @contextmanager
    def _counting_reads(self) -> Iterator[None]:
        """Count the calls by which our code would wait for a GPU."""

        def counting(read: Callable[..., Any]) -> Callable[..., Any]:
            def count_and_read(*args: Any, **kwargs: Any) -> Any:
                caller = sys._getframe(1).f_globals["__name__"]
                self.findings.device_reads += (
                    caller.startswith("lightning_dp.") and caller not in _ALWAYS_ON_THE_CPU
                )
                return read(*args, **kwargs)

            return count_and_read

        counters: dict[str, Any] = {name: counting(getattr(Tensor, name)) for name in _HOST_READS}
        with self._untimed(), patch.multiple(Tensor, **counters):
            yield


@contextmanager
def _stopwatch(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)
