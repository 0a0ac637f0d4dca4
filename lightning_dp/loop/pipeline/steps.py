"""Run the user's steps through the stages, and give every rank the last stage's results."""

import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import is_dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dp._compat.lightning import LightningModule
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.messages import leaves, map_leaves
from lightning_dp.comm.transport import Traffic
from lightning_dp.engine.interop.absent import CannotSplitError
from lightning_dp.loop.pipeline import effects
from lightning_dp.loop.pipeline.effects import Effects
from lightning_dp.loop.pipeline.step_state import StepState
from lightning_dp.loop.uneven import discard_metric_updates
from lightning_dp.pipeline.forward import Activations, StageRunner
from lightning_dp.pipeline.groups import share_results
from lightning_dp.pipeline.model import StagedModel
from lightning_dp.pipeline.schedule import Links, Scheduler, Stage

_DIGEST_ELEMENTS = 2**14


class MicroBatch(NamedTuple):
    """One call of a step, which each of this rank's stages makes."""

    step: Callable[[], Any]
    digest: int
    seed: int
    attributes: dict[str, Any]
    """The module's plain attributes when the batch arrived, which a hook may have set for it."""


class Outcome(NamedTuple):
    """What one call of a step has returned and done on the last stage."""

    output: Any
    effects: Effects


def once_per_stage(stages: int, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """A step may change its batch, as in `batch.pop("labels")`, so only its last call gets the original."""
    calls = count(1)

    def call() -> Any:
        own_args, own_kwargs = (args, kwargs) if next(calls) == stages else _copied((args, kwargs))
        return step(*own_args, **own_kwargs)

    return call


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict) or type(value) in (list, tuple):
        return map_leaves(lambda _, leaf: _copied(leaf), value)
    if isinstance(value, UserDict) or (is_dataclass(type(value)) and hasattr(value, "__dict__")):
        value = copy(value)  # such as a tokenizer's `BatchEncoding`
        vars(value).update(_copied(vars(value)))
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_copied, value))
    return value


def digest_of(batch: Any) -> int:
    """Hash the shapes of a batch's tensors, and a sample of the values of those that are on the CPU."""
    digest = 0
    for _, leaf in leaves(dict(batch) if hasattr(batch, "keys") else batch):
        if type(leaf) is Tensor and leaf.layout == torch.strided:
            digest = zlib.crc32(repr(leaf.shape).encode(), digest)
            if leaf.is_cpu:
                sample = leaf.detach().reshape(-1)[:: leaf.numel() // _DIGEST_ELEMENTS + 1]
                sample = sample.clone(memory_format=torch.contiguous_format)
                digest = zlib.crc32(sample.view(torch.uint8).numpy().data, digest)
    return digest


class PipelinedSteps:
    """One rank's stages. All ranks of its pipeline must call the same methods with the same batches."""

    def __init__(self, module: LightningModule, staged: StagedModel, schedule: str, traffic: Traffic) -> None:
        placement, pipeline, device = staged.placement, staged.pipeline, staged.sharded.settings.device
        self.module, self.staged = module, staged
        self.runner = StageRunner(module, placement, device)
        self.step_state = StepState(module, staged)
        self.last_stage = len(placement.starts) - 1
        self.has_last_stage = pipeline.rank == pipeline.world_size - 1
        self.has_metrics = any(isinstance(each, Metric) for each in module.modules())
        self._has_checked_reads = False
        self.read_by_step: set[str] = set()
        """The module's attributes that `training_step` has read in the first window of several batches."""
        links = Links(pipeline, device, traffic)
        stages = [Stage(index, len(placement.starts), links) for index in placement.stages_of(pipeline.rank)]
        self._scheduler = Scheduler(schedule, stages)

    def train(self, batches: Sequence[MicroBatch], to_loss: Callable[[Any], Tensor | None]) -> list[Outcome]:
        """Run forward and backward. `to_loss` turns a step's output into what is differentiated."""
        work = _Steps(self, batches, to_loss, notes_reads=len(batches) > 1 and not self._has_checked_reads)
        with self._in_step():
            self._scheduler.train(work)
        self.runner.refuse_new_attributes(self.staged.pipeline.rank)
        outcomes, late_buffers = self._share(work.outcomes), self.step_state.settle()
        if work.reads is not None:
            self._has_checked_reads = True
            work.refuse_state_between_batches(outcomes, late_buffers)
            # This also keeps the last stage from going on if another has refused.
            self.read_by_step = set().union(*self.staged.pipeline.share_all(sorted(work.last_reads)))
        return outcomes

    def evaluate(self, batch: MicroBatch) -> Any:
        work = _Steps(self, [batch], lambda _: None, notes_reads=False)
        with self._in_step():
            self._scheduler.evaluate(work)
        (outcome,) = self._share(work.outcomes)
        self.step_state.settle()
        effects.apply(self.module, outcome.effects, self.has_last_stage)
        return outcome.output

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        with ExitStack() as undo, self.runner.intercepting():
            override_on(self.staged, "is_in_step", True, undo)
            yield

    def _share(self, outcomes: list[Outcome]) -> list[Outcome]:
        pipeline, device = self.staged.pipeline, self.staged.sharded.settings.device
        own = [{"output": output, "effects": effects.sendable(done)} for output, done in outcomes]
        shared = share_results(own, pipeline, pipeline.world_size - 1, device)
        return [Outcome(each["output"], Effects(*each["effects"])) for each in shared]


class _Steps:
    """The `StageWork` of one window, or of one batch in evaluation."""

    def __init__(
        self,
        steps: PipelinedSteps,
        batches: Sequence[MicroBatch],
        to_loss: Callable[[Any], Tensor | None],
        notes_reads: bool,
    ) -> None:
        self.digests: Sequence[int] = [batch.digest for batch in batches]
        self.outcomes: list[Outcome] = []
        self.reads: set[str] | None = set() if notes_reads else None
        """The module's attributes that the stages before the last have read."""
        self.last_reads: set[str] = set()
        self._steps, self._batches, self._to_loss = steps, batches, to_loss
        self._attributes: dict[int, dict[str, Any]] = {}
        """The module's plain attributes as each stage sees them, which is at a batch of its own."""
        self._assigned: set[str] = set()

    def forward(self, stage: int, index: int, received: Activations | None) -> Activations | Tensor | None:
        steps, batch = self._steps, self._batches[index]
        attributes, is_last = self._attributes.setdefault(stage, {}), stage == steps.last_stage
        attributes |= effects.changes(self._batches[index - 1].attributes if index else {}, batch.attributes)
        run = partial(steps.runner.run, stage, batch.step, received, batch.seed)
        with ExitStack() as undo:
            undo.enter_context(steps.step_state.watching(stage))
            done = undo.enter_context(effects.recording(steps.module, attributes))
            if self.reads is not None:
                undo.enter_context(
                    effects.noting_reads(steps.module, self.last_reads if is_last else self.reads)
                )
            if not is_last and steps.has_metrics:
                discard_metric_updates(steps.module, undo)
            output = steps.staged.sharded.run_gathered(run)
        attributes |= done.assigned
        if not is_last:
            self._assigned |= done.assigned.keys()
            return output
        steps.runner.require_present(output, "the result of the step")
        steps.runner.require_present([value for _, value, *_ in done.logs], "a logged value")
        self.outcomes.append(Outcome(effects.detached(output), done))
        return self._to_loss(output)

    def weights(self) -> list[Tensor]:
        return self._steps.staged.sharded.weights_in_use()

    def refuse_state_between_batches(self, outcomes: list[Outcome], late_buffers: set[str]) -> None:
        assigned = late_buffers | {name for outcome in outcomes for name in outcome.effects.assigned}
        if stale := sorted((assigned - self._assigned) & (self.reads or set())):
            raise CannotSplitError(
                f"`training_step` reads `self.{stale[0]}` before the last stage, and assigns it only there. "
                "A batch starts before the previous one has ended, so it would see an old value. Derive it "
                "from the batch or from `global_step`, or use `strategy='ldp_fsdp2'`."
            )
