"""`AsyncDPStrategy`: data parallelism in which no step waits for the slowest rank."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    Trainer,
    TrainerFn,
    optimizers_to_device,
)
from lightning_dp._compat.patches import override_on
from lightning_dp._values import Count, NoneWord
from lightning_dp.async_dp.sequencer import Ledger, StalenessRules
from lightning_dp.async_dp.worker import AsyncWorker, Packing, VersionPlane, open_version_groups
from lightning_dp.comm.control import Op
from lightning_dp.comm.groups import open_transport
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.quantised.module import move_quantised
from lightning_dp.engine.quantised.weights import without_quantised
from lightning_dp.engine.registry import BufferSync, describe, parameters_of, require_same, shared_tensors
from lightning_dp.loop import hooks
from lightning_dp.loop.async_dp.epochs import AsyncEpochs, check_fit, check_optimizer
from lightning_dp.loop.async_dp.steps import AsyncSteps, agree_on_clocks
from lightning_dp.loop.checkpointing import TrainingState
from lightning_dp.loop.lockstep import agree_on_results
from lightning_dp.loop.stopping import agree_on_decisions
from lightning_dp.model.meta_init import has_meta_tensors, materialise
from lightning_dp.model.policies import Policy
from lightning_dp.strategies.arguments import taken_by
from lightning_dp.strategies.base import BaseStrategy

_KEY = "asynchronous"
_BACKLOG_BYTES = 2**30


class AsyncState(TrainingState):
    """Every rank holds the whole model. A checkpoint also records which batches the epoch has used."""

    _strategy: "AsyncDPStrategy"
    ranks_share_one_model = False

    @override
    def reads_in_step(self) -> bool:
        return self._strategy._rules.is_synchronous

    @override
    def skips_batches(self) -> bool:
        return self._strategy._epochs is not None and self._strategy._epochs.is_shared

    @override
    def local_extras(self) -> dict[str, Any]:
        return {_KEY: self._strategy._place} if self._strategy._place else {}

    @override
    def load_extras(self, extras: dict[str, Any]) -> None:
        if self._strategy._epochs is not None:
            self._strategy._epochs.saved = extras.get(_KEY, {})


class AsyncDPStrategy(BaseStrategy):
    """For stragglers and mixed hardware. A step averages gradients from whichever ranks bring them.

    Args:
        max_staleness: How many steps older than the model the weights may be that a gradient was computed on.
            With 0 each rank gives one gradient a step, as under DDP. A step waits rather than exceed the
            bound.
        backup_workers: If above 0, a step takes the first `world_size - backup_workers` gradients of the
            current weights and drops the late ones. No gradient is stale then, whatever `max_staleness` is.
        broadcast_buffers: Whether the ranks take one rank's buffers for validation and checkpoints.
        forward_sync_buffers: If given, it decides that, and the buffers are shared at the start in any case.
        bucket_cap_mb: Accepted from a DDP config. A step's gradients travel as one buffer.
    """

    strategy_name = "ldp_async"
    _state_class = AsyncState

    def __init__(
        self,
        max_staleness: Count = 4,
        backup_workers: Count = 0,
        *,
        broadcast_buffers: bool | NoneWord | None = True,
        forward_sync_buffers: bool | NoneWord | None = None,
        bucket_cap_mb: float | NoneWord | None = None,
        transport: str = "auto",
        activation_checkpointing_policy: Policy = None,
        exact_evaluation: bool = False,
        state_dict_type: str = "full",
        save_trainable_only: bool = False,
        async_save: bool = False,
        timeout: float | timedelta | NoneWord | None = 1800,
        process_group_backend: str | None = None,
        start_method: str = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**taken_by(BaseStrategy, locals()), **kwargs)
        self.max_staleness = _values.count("max_staleness", max_staleness)
        if _values.optional(bucket_cap_mb) is not None:
            _values.positive("bucket_cap_mb", bucket_cap_mb, "MiB", most=1e12)
        self.backup_workers = _values.count("backup_workers", backup_workers)
        broadcast_buffers = _values.optional_flag("broadcast_buffers", broadcast_buffers)
        forward_sync_buffers = _values.optional_flag("forward_sync_buffers", forward_sync_buffers)
        self._shares_buffers_at_start = broadcast_buffers is not False or forward_sync_buffers is not None
        self._shares_buffers = self._shares_buffers_at_start and forward_sync_buffers is not False
        self._link: Transport | None = None
        self._epochs: AsyncEpochs | None = None
        self._steps: AsyncSteps | None = None
        self._place: dict[str, Any] = {}
        self._shared: set[Tensor] = set()
        """The parameters that all ranks have got from rank 0."""

    @property
    def gradients_per_step(self) -> int:
        """How many gradients a step averages, each of `accumulate_grad_batches` batches."""
        return self._rules.quorum

    @property
    def _rules(self) -> StalenessRules:
        return StalenessRules(self.world_size, self.max_staleness, self.backup_workers)

    @property
    @override
    def _plane(self) -> VersionPlane:
        assert isinstance(self._control, VersionPlane)
        return self._control

    # Set-up

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        assert self._control is not None
        if not isinstance(self._control, VersionPlane):
            self._control = VersionPlane(self._control.group, self._control.device_group)
            group = open_version_groups(dist.group.WORLD, self._timeout).gradients
            # Each step has new buffers, which are private, so shared memory would only add a message.
            name = "p2p" if self._transport_name == "auto" else self._transport_name
            self._link = open_transport(name, group, torch.device("cpu"), self.traffic)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self._module.trainer
        if trainer.state.fn == TrainerFn.FITTING:
            self._epochs = AsyncEpochs(trainer, self._plane, self._rules, self._undo)
            self._undo.callback(setattr, self, "_epochs", None)

    @override
    def _progress(self, trainer: Trainer) -> Callable[[], Sequence[int]]:
        """Collectives run in the background here, so the step tells where a rank has failed."""
        plane = self._plane
        return lambda: (plane.negotiations, trainer.global_step)

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        return super()._common_settings(trainer) | {
            "max_staleness": self.max_staleness,
            "backup_workers": self.backup_workers,
            "broadcast_buffers": self._shares_buffers_at_start,
            "forward_sync_buffers": self._shares_buffers,
        }

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting:
            check_fit(trainer, self._rules)
        if has_meta_tensors(model):
            self._uninitialised = materialise(model, self.root_device)
        shared_tensors(model)  # refuses lazy modules
        self._broadcast_model(model, self._shares_buffers_at_start)
        move_quantised(model, self.root_device)
        with without_quantised(model):
            self.precision_plugin.convert_module(model)
            self.model_to_device()
        self._shared = set(model.parameters())
        if is_fitting:
            self.setup_optimizers(trainer)
            check_optimizer(trainer)
        self.setup_precision_plugin()
        if is_fitting:
            optimizers_to_device(self.optimizers, self.root_device)
            self._expose_gradients(self._whole_gradients)

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        if self._epochs is None:
            return super()._keep_in_step(trainer)
        plane, undo = self._plane, self._undo
        agree_on_results(trainer, plane, plane, self._exact_evaluation, undo)
        plane.watch_default_group(undo)
        self._steps = AsyncSteps(trainer, plane, self._rules, self._epochs, undo)
        undo.callback(setattr, self, "_steps", None)
        if plane.world_size > 1:
            agree_on_decisions(trainer, plane, undo)
            agree_on_clocks(trainer, plane, undo)

        def on_epoch_end(end_epoch: hooks.Method) -> None:
            self._agree_on_buffers()
            end_epoch()

        hooks.wrap(trainer.fit_loop, "on_advance_end", "async", on_epoch_end, undo)

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self._epochs is not None:
            self._epochs.start_workers(self._new_worker)

    def _new_worker(self, ledger: Ledger | None) -> AsyncWorker:
        assert self._link is not None and self._steps is not None
        self._steps.start_epoch()
        packing = self._agree_on_parameters()
        backlog = max(self._rules.window + 2, _BACKLOG_BYTES // packing.usual_bytes)
        group = open_version_groups(dist.group.WORLD, self._timeout).messages
        return AsyncWorker(group, self._link, packing, ledger, self._plane.position, backlog, self._timeout)

    def _agree_on_parameters(self) -> Packing:
        """Agree on the parameters at an epoch's start, since layers may have been added or unfrozen."""
        module, plane = self._module, self._plane
        named = {param: name for name, param in shared_tensors(module, buffers=False)}
        optimized = [param for optimizer in self.optimizers for param in parameters_of(optimizer)]
        local = set(module.parameters()) - named.keys()
        params = [p for p in dict.fromkeys([*named, *optimized]) if p not in local]
        params = [p for p in params if p.is_floating_point() or p.is_complex()]
        plane.negotiate(Op.SET_UP)
        described = [describe(named.get(p, "a tensor outside the model"), p) for p in params]
        require_same(plane, "models", described)
        broadcast_tensors([p for p in params if p not in self._shared], plane.device_group, self.root_device)
        self._shared = {*optimized, *module.parameters()}
        trainable = plane.maximum([param.requires_grad for param in params])
        return Packing(params, trainable, self._shared, self.root_device)

    # One model for validation and checkpoints

    def _agree_on_buffers(self) -> None:
        """Give all ranks the buffers of the rank that has trained on the most batches."""
        if self._steps is None or not self._shares_buffers:
            return
        source = max(self._negotiate(Op.SYNC_BUFFERS, self._steps.computed), key=lambda r: r.detail).rank
        with ExitStack() as meanwhile:
            override_on(self._plane, "idle", self._plane.rank != source, meanwhile)
            buffers = BufferSync(self._module, self._plane, self.root_device, True)
            buffers.note_step()
            buffers.negotiate_and_sync()

    @override
    def on_validation_start(self) -> None:
        self._agree_on_buffers()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._place = {}
        if self._epochs is not None:
            self._negotiated_control(Op.SAVE_CHECKPOINT)
            self._place = self._epochs.state_dict()
            self._agree_on_buffers()
        return super().lightning_module_state_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_link", "_epochs", "_steps")), "_shared": set()}
