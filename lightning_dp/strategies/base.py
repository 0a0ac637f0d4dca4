"""What all our strategies share: arguments, process groups, the control plane and set-up."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._values import NoneWord
from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.comm.groups import TRANSPORTS, Groups, device_timeout, open_groups, open_transport
from lightning_dp.comm.lanes import keeping_threads
from lightning_dp.comm.restarts import init_on_unused_keys, store_outlives_ranks
from lightning_dp.comm.topology import connect, connected_peers, connecting_on_demand
from lightning_dp.comm.transport import Traffic, Transport
from lightning_dp.comm.users_calls import before_collectives, has_listener
from lightning_dp.engine.copies import stop_hiding
from lightning_dp.engine.earlier_views import EarlierViews
from lightning_dp.engine.paged_module import commit_edits, gathered, is_held_whole, make_whole
from lightning_dp.engine.registry import describe, ignored_ids, require_same, shared_tensors
from lightning_dp.engine.shared_writes import sharing_writes
from lightning_dp.engine.unit import unit_of
from lightning_dp.strategies import arguments, likeness, namespace
from lightning_dp.strategies._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    Trainer,
    TrainerFn,
)
from lightning_dp.strategies.arguments import check_stock_arguments
from lightning_dp.strategies.batchnorm import enable_cpu_sync_batchnorm
from lightning_dp.strategies.collectives import MeetingStrategy
from lightning_dp.strategies.finding import find_whole_checkpoints
from lightning_dp.strategies.hand_back import ShardedInPlace, sharded_models_in
from lightning_dp.strategies.launchers import ProcessLauncher, ScriptLauncher
from lightning_dp.strategies.loader_workers import LoaderWorkers
from lightning_dp.strategies.lockstep import agree_on_epoch_length, keep_in_step
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.policies import Policy, check_policy, select_modules
from lightning_dp.strategies.precision import check_plugin
from lightning_dp.strategies.recompute import recompute_in_backward
from lightning_dp.strategies.signals import defer_signals, hold_requeue_signal, save_signal
from lightning_dp.strategies.slots import check_slots
from lightning_dp.strategies.supervision import Supervisor, refuse_to_save

_T = TypeVar("_T")
_between_runs = ExitStack()


class BaseStrategy(MeetingStrategy):
    """Derives from `DDPStrategy`, which Lightning requires for samplers and compiled models.

    Args:
        transport: How tensors travel: "native" uses the backend's collectives, "p2p" sends and receives,
            and "shared_memory" is for CPU ranks on one host. "auto" picks the fastest.
        activation_checkpointing_policy: The modules to recompute in backward: classes, class names, or
            one of torch's FSDP wrap policies.
        exact_evaluation: Whether validation and test count each sample once. Lightning's sampler repeats a
            few so that the ranks get equal shares.
        timeout: How long a rank waits for the others, as a `timedelta` or in seconds.
        process_group_backend: The backend of `torch.distributed`; NCCL on GPUs and Gloo on CPUs by default.
        start_method: How ranks are started, unless `torchrun` or SLURM has started them: "popen", "spawn",
            "fork" or "forkserver".
    """

    _pages_weights = False
    """Whether the strategy can take over a model that ZeRO-3 has left sharded."""
    _ranks_have_one_model = True
    """Whether all ranks have the same weights after each step."""
    _shards_state = False
    _earlier_views = EarlierViews()
    _all_raised_alike = False
    """If so, the run has failed, but every collective that this rank has launched will end."""

    def __init__(
        self,
        *,
        transport: str = "auto",
        activation_checkpointing_policy: Policy = None,
        exact_evaluation: bool = False,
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
        arguments.reject_unknown(type(self), kwargs.keys())
        check_stock_arguments(**kwargs)
        methods = ("popen", "spawn", "fork", "forkserver")
        activation_checkpointing_policy = _values.optional(activation_checkpointing_policy)
        process_group_backend = _values.optional(process_group_backend)
        if process_group_backend is not None and ":" not in str(process_group_backend):
            backends = [name for name in dist.Backend.backend_list if dist.is_backend_available(name)]
            process_group_backend = _values.one_of(
                "process_group_backend", str(process_group_backend), backends
            )
        check_policy("activation_checkpointing_policy", activation_checkpointing_policy)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=None if _values.optional(timeout) is None else _values.duration("timeout", timeout),
            start_method=_values.one_of("start_method", start_method, methods),
        )
        self.traffic = Traffic()
        """What this rank has sent for gradients and weights, and how long it has waited."""
        self._transport_name = _values.one_of("transport", transport, ("auto", *TRANSPORTS))
        self._recompute_policy = activation_checkpointing_policy
        self._exact_evaluation = _values.flag("exact_evaluation", exact_evaluation)
        self._control: ControlPlane | None = None
        self._transport: Transport | None = None
        self._undo = ExitStack()
        self._failed = False
        self._supervisor: Supervisor | None = None

    @property
    def has_batch(self) -> bool:
        """False in a step for which this rank has no data, when batch hooks get an earlier batch again."""
        return self._control is None or not self._control.idle

    @contextmanager
    def full_parameters(self, module: nn.Module | None = None) -> Iterator[None]:
        """Make `module`, by default the model, an ordinary module on every rank, during or after a run.

        Enter it on every rank. Inside, ranks may work on their own, and what one of them writes reaches all.
        """
        root = self.lightning_module
        if (module := root if module is None else module) is None:
            raise RuntimeError(
                "`full_parameters` needs a module: pass one, or call it after `fit` has begun."
            )
        if self._ranks_have_one_model:
            self._meet(Intent.FULL_PARAMETERS)
        elif self._pages_weights:
            self.barrier()
        with ExitStack() as stack:
            self._finish_gathers()
            stack.enter_context(gathered(module))
            for sharded in sharded_models_in(module):
                stack.enter_context(sharded.held_whole(module))
            if self._ranks_have_one_model and self._control is not None and dist.is_initialized():
                per_rank = ignored_ids(module if root is None else root)
                stack.enter_context(sharing_writes(module, per_rank, self._control, self.root_device))
            yield

    def _finish_gathers(self) -> None:
        """Of weights that are whole on every rank between steps."""

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Lightning's names stay Lightning's. Importing the package registers ours."""

    @override
    def _configure_launcher(self) -> None:
        check_slots(self)
        check_plugin(self.precision_plugin)
        assert self.cluster_environment is not None
        if self._start_method == "popen":
            self._launcher = ScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = ProcessLauncher(self, start_method=self._start_method)

    def _supervise(self, trainer: Trainer, run: Callable[[], _T]) -> _T:
        """The launcher calls it on each rank. It sees an exception before any `on_exception` hook does."""
        outer, supervisor = self._supervisor, Supervisor(trainer)
        self._supervisor = supervisor
        try:
            if outer is None:
                supervisor.undo.enter_context(keeping_threads())
            find_whole_checkpoints(trainer, supervisor.undo)
            signals = {signal.SIGTERM, save_signal(trainer) or signal.SIGTERM}
            return supervisor.run(partial(LoaderWorkers(signals, supervisor.undo).naming_deaths, run))
        finally:
            self._supervisor, self._all_raised_alike = outer, supervisor.all_raised_alike
            if supervisor.fatal_verdict is not None:
                self._failed = True
                refuse_to_save(trainer, "the ranks did not all stop at the same place", self._undo)

    @override
    def setup_distributed(self) -> None:
        is_new, world_size = not dist.is_initialized(), self.num_nodes * self.num_processes
        with ExitStack() as meanwhile:
            if store_outlives_ranks():
                override_on(dist, "init_process_group", init_on_unused_keys, meanwhile)
            timeout = device_timeout(self._timeout, self._get_process_group_backend())
            override_on(self, "_timeout", timeout, meanwhile)
            meanwhile.enter_context(connecting_on_demand(world_size))
            super().setup_distributed()
        if is_new:
            connect(dist.group.WORLD, connected_peers(dist.get_rank(), dist.get_world_size()))
        groups = self._open_groups()
        if self._control is None or self._control.group is not groups.control:
            self._control = ControlPlane(groups.control, groups.device)
            self._transport = open_transport(
                self._transport_name, groups.data, self.root_device, self.traffic
            )

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        assert self._control is not None and self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._control.notices = self._control.agreed_notices = 0
        self._control.patience = None
        self._watch_peers(trainer)
        self._require_same("settings", likeness.describe_values(self._common_settings(trainer)))
        self._control.consistency.forget()
        self._speed_up_meetings()
        self._serve_during_users_collectives()
        agree_on_epoch_length(trainer, self._control, self._undo)

    def _serve_during_users_collectives(self) -> None:
        """A rank that waited in one could not serve another, as one whose data has ended. So they meet."""
        control, world = self._control, dist.group.WORLD
        assert control is not None and world is not None
        if control.world_size > 1 and (self._ranks_have_one_model or has_listener(world)):
            meet = partial(control.meet, Intent.CALL_TO_TORCH_DISTRIBUTED)
            before_collectives(world, meet if self._ranks_have_one_model else lambda: None, self._undo)

    def _keep_serving(self) -> None:
        """The same after a run whose model stays sharded. Call it on all ranks, after teardown."""
        control = self._control
        if control is not None and control.world_size > 1 and self._ranks_have_one_model and not self._failed:
            _between_runs.close()
            plane = ControlPlane(control.group, control.device_group)  # which keeps no model alive
            meet = partial(plane.meet, Intent.CALL_TO_TORCH_DISTRIBUTED)
            before_collectives(control.device_group, meet, _between_runs)

    def _speed_up_meetings(self) -> None:
        """Only once the ranks are known to have the same transport."""
        control, transport = self._control, self._transport
        assert control is not None and transport is not None
        if transport.world_size == control.world_size and (pipes := transport.pipes_for_meetings()):
            control.switch_to(pipes)

    def _watch_peers(self, trainer: Trainer) -> None:
        """End this run, naming the cause, if another rank of the control plane fails."""
        control, traffic = self._control, self.traffic
        if self._supervisor is not None and control is not None:
            hold_requeue_signal(trainer, control, self._supervisor.undo)
            self._supervisor.watch(control, lambda: (control.meetings, traffic.collectives))

    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        """What must be the same on all ranks of the control plane, by the name that users know."""
        return likeness.common_settings(self, trainer)

    def _require_same(self, what: str, descriptions: list[str]) -> None:
        if self._meet(Intent.SET_UP):
            assert self._control is not None
            require_same(self._control, what, descriptions)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        described = likeness.describe_optimizers(
            trainer.lightning_module, self.optimizers, self.lr_scheduler_configs
        )
        self._require_same("parameters or optimizers", described)

    def _open_groups(self) -> Groups:
        """Of the ranks that step together."""
        return open_groups(dist.group.WORLD, self._timeout)

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None and self._control is not None
        self._failed, self._control.patience = False, None
        self.accelerator.setup(trainer)
        commit_edits(self.model)
        if not self._pages_weights or is_held_whole(self.model):
            make_whole(self.model)
        for sharded in sharded_models_in(self.model):
            if not self._goes_on_with(sharded):
                sharded.make_whole()
        self._undo.callback(stop_hiding, self.model)
        if trainer.state.fn == TrainerFn.FITTING:
            if self._layer_sync is not None:
                self.model = self._layer_sync.apply(self.model)
            if self.root_device.type == "cpu":
                enable_cpu_sync_batchnorm(self.model, self._undo)
            if self._recompute_policy is not None:
                modules = select_modules(
                    "activation_checkpointing_policy", self._recompute_policy, self.model
                )
                recompute_in_backward(modules, self._undo)
        override_on(self, "_earlier_views", EarlierViews(), self._undo)
        if self._shards_state:
            self._earlier_views.note(self.model)
        self._set_up_model(trainer, self.model)
        if trainer.state.fn == TrainerFn.FITTING:
            self._earlier_views.warn_if_kept(self.model)
        self._keep_in_step(trainer)
        self._defer_signals(trainer)

    def _goes_on_with(self, sharded: ShardedInPlace) -> bool:
        """Whether this run takes over a model that `fully_shard` has sharded, as it is."""
        return False

    def _defer_signals(self, trainer: Trainer) -> None:
        """Have all ranks of the control plane act on SIGTERM and the requeue signal after the same step."""
        assert self._control is not None
        defer_signals(trainer, self._control, self._undo)

    def _keep_in_step(self, trainer: Trainer) -> None:
        """Make Lightning's loops take the same turns on all ranks, whatever data and logs each has."""
        assert self._control is not None
        keep_in_step(trainer, self._control, self._exact_evaluation, self._undo)

    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        """Place the model and, when fitting, create the optimizers."""
        raise NotImplementedError

    def _broadcast_model(self, model: nn.Module, buffers: bool) -> None:
        assert self._control is not None
        tensors = shared_tensors(model, buffers)
        self._control.meet(Intent.SET_UP)
        require_same(self._control, "models", [describe(name, tensor) for name, tensor in tensors])
        whole = (tensor for _, tensor in tensors if unit_of(tensor) is None)
        broadcast_tensors(whole, self._control.device_group, self.root_device)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    @override
    def teardown(self) -> None:
        self._undo.close()
        super().teardown()

    def __repr__(self) -> str:
        """It is all that a Trainer of the other namespace shows when it rejects us."""
        return f"<{namespace.advice(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        """Process groups and threads stay behind; `setup` makes new ones. So does sharded state."""
        return {
            **super().__getstate__(),
            **({"_optimizers": [], "lr_scheduler_configs": []} if self._shards_state else {}),
            "_control": None,
            "_transport": None,
            "_supervisor": None,
            "_undo": ExitStack(),
        }
