"""The `ScalingEfficiency` callback, and the variant of it that `lightning-dp scale` adds to a Trainer."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import EarlyStopping, LightningModule, ModelCheckpoint, Trainer
from lightning_dp._values import Count, NoneWord
from lightning_dp.callbacks import efficiency_report
from lightning_dp.callbacks.base import BaseCallback, data_parallel_ranks, ranks_per_step, require_own_trainer
from lightning_dp.callbacks.efficiency_report import Baseline, format_count
from lightning_dp.callbacks.step_timing import OPTIMIZER, StepRecorder, Tally, gather
from lightning_dp.loop import hooks
from lightning_dp.strategies.async_dp import AsyncDPStrategy
from lightning_dp.strategies.diloco import DiLoCoStrategy

_SHORTEST_DEFAULT_INTERVAL = 10
_PROGRESS_INTERVAL_SECONDS = 0.5


class ScalingEfficiency(BaseCallback):
    """Measures throughput, efficiency and where a step's time goes, and names a straggler.

    It logs `scaling/<name>` during training and `scaling_summary/<name>` at the end. Every rank needs it.

    Args:
        baseline: The samples a second of one rank alone, or the JSON file of an earlier run on any number of
            ranks. By default it is estimated from this run's steps without their waits.
        scaling: `"weak"` if the baseline has the same batch on a rank, `"strong"` if it has the same global
            batch. With a JSON baseline, the two runs' batches decide.
        warmup_steps: How many optimizer steps are left out at the start of each `fit`.
        json_path: The path or fsspec URL at which rank 0 writes the report. By default it is
            `scaling_efficiency.json` in the first logger's `log_dir`, if it has one.
        log_every_n_steps: The steps between logs; 0 logs only at the end. By default it is the Trainer's, but
            at least 10.
        batch_size: The samples in a rank's batch, or a function that counts them in a batch. By default they
            are read from the batch and the loader.
        tokens_per_sample: The tokens in each sample. By default they are read from `input_ids`, or from a
            first tensor of integers, padding included.
        count_tokens: A function that returns a batch's tokens, as a number or a tensor on any device. It
            takes the place of `tokens_per_sample`.
        verbose: Whether to print the table at the end.

    Attributes:
        report: The contents of the JSON file, on every rank, once training has ended. Spawned or forked ranks
            do not send it back to the main process: read the file or `trainer.callback_metrics` there.
    """

    def __init__(
        self,
        baseline: float | str | Path | None = None,
        *,
        scaling: str = "weak",
        warmup_steps: Count = 5,
        json_path: str | Path | None = None,
        log_every_n_steps: Count | NoneWord | None = None,
        batch_size: Count | NoneWord | Callable[[Any], int] | None = None,
        tokens_per_sample: Count | NoneWord | None = None,
        count_tokens: NoneWord | Callable[[Any], Any] | None = None,
        verbose: bool = True,
    ) -> None:
        baseline, json_path, count_tokens = map(_values.optional, (baseline, json_path, count_tokens))
        self._baseline: Baseline | None = None
        if isinstance(baseline, str | os.PathLike):
            self._baseline = Baseline.of(
                efficiency_report.check_report(efficiency_report.read_json(baseline), baseline)
            )
        elif baseline is not None:
            rate = _values.positive("baseline", baseline, "samples a second, or a path", most=1e18)
            self._baseline = Baseline(rate)
        samples = batch_size if callable(batch_size) else _values.optional_count("batch_size", batch_size, 1)
        tokens_per_sample = _values.optional_count("tokens_per_sample", tokens_per_sample, 1)
        if count_tokens is not None and (tokens_per_sample is not None or not callable(count_tokens)):
            raise ValueError("`count_tokens` takes a function of the batch, in place of `tokens_per_sample`.")
        is_file_name = isinstance(json_path, str | os.PathLike) and not os.path.isdir(json_path)
        if json_path is not None and not is_file_name:
            raise ValueError(f"`json_path={json_path!r}` is not valid. Name a file, such as 'run.json'.")
        log_every_n_steps = _values.optional_count("log_every_n_steps", log_every_n_steps)
        self.report: dict[str, Any] | None = None
        self._scaling = _values.one_of("scaling", scaling, ("weak", "strong"))
        self._warmup_steps = _values.count("warmup_steps", warmup_steps)
        self._verbose = _values.flag("verbose", verbose)
        self._json_path, self._log_every_n_steps = json_path, log_every_n_steps
        self._counting: tuple[Any, int | None, Any] = (samples, tokens_per_sample, count_tokens)
        self._recorder: StepRecorder | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_own_trainer(self, trainer)
        if sum(isinstance(c, ScalingEfficiency) for c in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("The Trainer has several `ScalingEfficiency` callbacks. Keep one.")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        self.report, self._recorder = None, StepRecorder(trainer, self._warmup_steps, *self._counting)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder is not None:
            self._recorder.begin_epoch()

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder is not None:
            self._recorder.begin_batch(batch)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._recorder is not None:
            self._recorder.tracker.begin_backward(loss)

    @override
    @torch.compiler.disable
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._recorder is not None:
            self._recorder.tracker.stopwatch.switch(OPTIMIZER)
            self._recorder.record_learning_rate()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        recorder = self._recorder
        if recorder is None or not recorder.end_batch(batch):
            return
        interval = self._interval(trainer)
        if interval and recorder.steps % interval == 0:
            self._log_window(trainer, recorder)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder is not None:
            self._recorder.tracker.pause()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder is not None:
            self._recorder.tracker.pause()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (recorder := self._recorder) is None:
            return
        self._stop()
        recorder.read(wait=True)
        tallies = gather(trainer, recorder.total.finished(trainer.strategy.root_device))
        self.report = report = {
            "format": efficiency_report.REPORT_FORMAT,
            "strategy": _name_of(trainer.strategy),
            "device": trainer.strategy.root_device.type,
            "threads": torch.get_num_threads(),
            "nodes": trainer.num_nodes,
            "warmup_steps": self._warmup_steps,
            "learning_rate": recorder.learning_rate,
            **self._summarise(trainer, recorder, tallies),
        }
        report["findings"] += self._caveats(trainer, recorder, report)
        efficiency_report.log(trainer, report, "scaling_summary")
        if trainer.is_global_zero:
            if self._verbose:
                print(f"\n{efficiency_report.format_table(report)}", flush=True)
            efficiency_report.write_json(trainer, report, self._json_path)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recorder": None}

    def _stop(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.tracker.pause()
            recorder.undo.close()

    def _interval(self, trainer: Trainer) -> int:
        if self._log_every_n_steps is not None:
            return self._log_every_n_steps
        default = trainer.log_every_n_steps  # type: ignore[attr-defined]
        return default and max(default, _SHORTEST_DEFAULT_INTERVAL)

    def _log_window(self, trainer: Trainer, recorder: StepRecorder) -> None:
        own = recorder.take_window().finished(trainer.strategy.root_device)
        must_not_block = isinstance(trainer.strategy, DiLoCoStrategy | AsyncDPStrategy)
        tallies = [own] if must_not_block else gather(trainer, own)
        efficiency_report.log(trainer, self._summarise(trainer, recorder, tallies), "scaling")

    def _summarise(self, trainer: Trainer, recorder: StepRecorder, tallies: list[Tally]) -> dict[str, Any]:
        guessed = {"samples_per_second", "global_batch"} if recorder.has_unknown_batch_size else set()
        return efficiency_report.summarise(
            tallies,
            ranks=trainer.world_size,
            ranks_per_batch=max(1, trainer.world_size // data_parallel_ranks(trainer)),
            ranks_per_step=ranks_per_step(trainer),
            baseline=self._baseline,
            scaling=self._scaling,
            estimates=guessed | recorder.tracker.estimates,
            knows_bytes=recorder.tracker.knows_bytes,
        )

    def _caveats(self, trainer: Trainer, recorder: StepRecorder, report: dict[str, Any]) -> list[str]:
        if not report["steps"]:
            return [
                f"No step was measured: the run had {format_count(recorder.steps, 'step')}, and "
                f"`warmup_steps={self._warmup_steps}`. Train for longer, or lower that."
            ]
        caveats = []
        if recorder.has_unknown_batch_size:
            caveats.append("A batch has counted as one sample, since its size is unknown. Give `batch_size`.")
        if not efficiency_report.knows_all_ranks(report):
            caveats.append("Only this replica was measured. The others are taken to be there, and like it.")
        if isinstance(trainer.strategy, DiLoCoStrategy) and trainer.world_size > 1:
            period = trainer.strategy._round_settings.sync_every
            if report["steps"] < period:
                caveats.append(
                    f"The measured steps are less than DiLoCo's round of {period}, so they misstate its "
                    "communication. Measure whole rounds."
                )
        return caveats


def _name_of(strategy: Any) -> str:
    stage = getattr(strategy, "stage", None)
    return type(strategy).__name__ + (f"(stage={stage})" if stage else "")


class SweepProbe(ScalingEfficiency):
    """Measures one run of `lightning-dp scale`, and keeps it from stopping early or saving checkpoints.

    It is here and not in `cli/`, because only `callbacks/` is loaded for both of Lightning's namespaces.
    """

    def __init__(self, steps: int, scratch: str, progress_file: Path, **settings: Any) -> None:
        super().__init__(log_every_n_steps=0, **settings)
        self._steps, self._scratch, self._progress_file = steps, scratch, progress_file
        self._last_progress_time = -math.inf

    def join(self, trainer: Any) -> None:
        """Take the place of the user's `ScalingEfficiency`, and count samples and tokens as it would."""
        others = []
        for callback in trainer.callbacks:
            if isinstance(callback, ScalingEfficiency):
                self._counting = callback._counting if callback is not self else self._counting
                continue
            others.append(callback)
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath, callback.save_top_k, callback.save_last = self._scratch, 0, False
            elif isinstance(callback, EarlyStopping):
                callback.patience = sys.maxsize
        trainer.callbacks = [self, *others]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.join(trainer)  # again, since `configure_callbacks` may have added some
        # This is never undone, since the process ends with the run.
        hooks.wrap(trainer, "save_checkpoint", "efficiency", self._save_in_scratch, ExitStack())

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if not pl_module.automatic_optimization:  # `global_step` then counts each optimizer, or none
            trainer.fit_loop.epoch_loop.max_steps *= max(1, len(trainer.optimizers))

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args)
        assert self._recorder is not None
        steps = trainer.global_step if pl_module.automatic_optimization else self._recorder.steps
        if not pl_module.automatic_optimization and steps >= self._warmup_steps + self._steps:
            trainer.should_stop = True
        is_due = time.monotonic() - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS
        if trainer.local_rank == 0 and is_due:
            self._progress_file.write_text(str(steps))
            self._last_progress_time = time.monotonic()

    def _save_in_scratch(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Save only in the scratch folder, where Lightning's tuners read their checkpoints back."""
        if str(filepath).startswith(self._scratch):
            save(filepath, *args, **kwargs)
