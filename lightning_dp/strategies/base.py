"""Lightning's collectives, each begun with a meeting.

A rank that waits in one can thus serve the others, and ranks that are out of step get an error, not a hang.

What all our strategies share: arguments, process groups, the control plane and set-up.

Saving and resuming for all synchronous strategies, which only say what each rank holds.
"""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    DDPStrategy,
    LightningModule,
    Path,
    Precision,
    Trainer,
    TrainerFn,
    WeightAveraging,
    optimizers_to_device,
)
from lightning_dp._compat.namespaces import import_advice
from lightning_dp._compat.patches import override_on
from lightning_dp._values import NoneWord
from lightning_dp.checkpoint import names, rank_states
from lightning_dp.checkpoint.collective import Alone, on_rank_zero, together
from lightning_dp.checkpoint.format import FORMAT_VERSION, PRIVATE_KEY, CheckpointError
from lightning_dp.checkpoint.gathering import copy_strays
from lightning_dp.checkpoint.names import (
    match_optimizer,
    match_weights,
    require_same_class,
    require_same_frozen,
    sample_frozen,
)
from lightning_dp.checkpoint.storage import warn_if_too_large
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.groups import (
    TRANSPORTS,
    Groups,
    device_timeout,
    init_on_unused_keys,
    open_groups,
    open_transport,
    store_outlives_ranks,
)
from lightning_dp.comm.messages import broadcast_tensors, map_leaves
from lightning_dp.comm.streams import keeping_threads
from lightning_dp.comm.topology import connect, connected_peers, connecting_on_demand
from lightning_dp.comm.transport import Traffic, Transport
from lightning_dp.comm.user_collectives import before_collectives, has_listener
from lightning_dp.engine.interop.module_copies import stop_hiding
from lightning_dp.engine.interop.optimizer_rules import has_own_format
from lightning_dp.engine.interop.writes import EarlierViews, sharing_writes
from lightning_dp.engine.registry import describe, ignored_ids, require_same, shared_tensors
from lightning_dp.engine.zero3.module import commit_edits, gathered, is_held_whole, make_whole
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.loop.batchnorm import enable_cpu_sync_batchnorm
from lightning_dp.loop.checkpoint_paths import find_whole_checkpoints, keep_last_link_whole
from lightning_dp.loop.checkpointing import CheckpointStore, is_custom
from lightning_dp.loop.drift import compare_weights
from lightning_dp.loop.launchers import ProcessLauncher, ScriptLauncher, check_slots
from lightning_dp.loop.loader_workers import LoaderWorkers
from lightning_dp.loop.lockstep import keep_in_step
from lightning_dp.loop.precision import check_plugin, unwrap
from lightning_dp.loop.resume import Replay, capture_rank, resume_ranks
from lightning_dp.loop.stopping import PREEMPTION, defer_signals, hold_requeue_signal, save_signal
from lightning_dp.loop.supervision import Supervisor, refuse_to_save
from lightning_dp.loop.uneven import agree_on_epoch_length
from lightning_dp.model.after_run import ShardedInPlace, sharded_models_in
from lightning_dp.model.meta_init import has_meta_tensors, require_filled
from lightning_dp.model.policies import Policy, check_policy, recompute_in_backward, select_modules
from lightning_dp.strategies import arguments
from lightning_dp.strategies.arguments import (
    check_stock_arguments,
    common_settings,
    describe_optimizers,
    describe_values,
)

_T = TypeVar("_T")
_PATIENCE_AFTER_AN_ERROR = timedelta(seconds=20)


class MeetingStrategy(DDPStrategy):
    _control: ControlPlane | None = None

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._negotiate(Op.BARRIER)

    @override
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if not self._negotiate(Op.BROADCAST):
            return super().broadcast(obj, src)
        assert self._control is not None
        box = [obj]
        dist.broadcast_object_list(box, src, group=self._control.group)
        return box[0]

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if isinstance(tensor, Tensor) and group in (None, dist.group.WORLD):
            self._meet_with_equal_shapes(Op.REDUCE, tensor)
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group in (None, dist.group.WORLD):
            self._meet_with_equal_shapes(Op.ALL_GATHER, tensor)
        return super().all_gather(tensor, group, sync_grads)

    @torch.compiler.disable
    def _negotiate(self, op: Op, detail: int = 0) -> list[Request]:
        """Meet the other ranks, if they have been started."""
        if self._control is None or not dist.is_initialized():
            return []
        self._shorten_patience_after_an_error()
        return self._control.negotiate(op, detail=detail)

    @torch.compiler.disable
    def _meet_with_equal_shapes(self, op: Op, tensor: Tensor) -> None:
        """A backend that is given unequal ones aborts, hangs or returns garbage."""
        if (
            len({request.detail for request in self._negotiate(op, hash((*tensor.shape, tensor.itemsize)))})
            > 1
        ):
            assert self._control is not None
            what = f"tensors for `{op.name.lower()}`, which needs equal shapes"
            require_same(self._control, what, [describe("tensor", tensor)])

    def _shorten_patience_after_an_error(self) -> None:
        """All ranks have raised alike, but a callback that then saves may do so on only one."""
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        if self._control is not None:
            interrupted = trainer is not None and trainer.interrupted
            self._control.patience = _PATIENCE_AFTER_AN_ERROR if interrupted else None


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
            self._negotiate(Op.FULL_PARAMETERS)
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
            if supervisor.fatal_cause is not None:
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
        self._require_same("settings", describe_values(self._common_settings(trainer)))
        self._control.consistency.forget()
        self._speed_up_meetings()
        self._serve_during_users_collectives()
        agree_on_epoch_length(trainer, self._control, self._undo)

    def _serve_during_users_collectives(self) -> None:
        """A rank that waited in one could not serve another, as one whose data has ended. So they meet."""
        control, world = self._control, dist.group.WORLD
        assert control is not None and world is not None
        if control.world_size > 1 and (self._ranks_have_one_model or has_listener(world)):
            negotiate = partial(control.negotiate, Op.CALL_TO_TORCH_DISTRIBUTED)
            before_collectives(world, negotiate if self._ranks_have_one_model else lambda: None, self._undo)

    def _keep_serving(self) -> None:
        """The same after a run whose model stays sharded. Call it on all ranks, after teardown."""
        control = self._control
        if control is not None and control.world_size > 1 and self._ranks_have_one_model and not self._failed:
            _between_runs.close()
            plane = ControlPlane(control.group, control.device_group)  # which keeps no model alive
            negotiate = partial(plane.negotiate, Op.CALL_TO_TORCH_DISTRIBUTED)
            before_collectives(control.device_group, negotiate, _between_runs)

    def _speed_up_meetings(self) -> None:
        """Only once the ranks are known to have the same transport."""
        control, transport = self._control, self._transport
        assert control is not None and transport is not None
        if transport.world_size == control.world_size and (pipes := transport.local_channel()):
            control.switch_to(pipes)

    def _watch_peers(self, trainer: Trainer) -> None:
        """End this run, naming the cause, if another rank of the control plane fails."""
        control, traffic = self._control, self.traffic
        if self._supervisor is not None and control is not None:
            hold_requeue_signal(trainer, control, self._supervisor.undo)
            self._supervisor.watch(control, lambda: (control.negotiations, traffic.collectives))

    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        """What must be the same on all ranks of the control plane, by the name that users know."""
        return common_settings(self, trainer)

    def _require_same(self, what: str, descriptions: list[str]) -> None:
        if self._negotiate(Op.SET_UP):
            assert self._control is not None
            require_same(self._control, what, descriptions)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        described = describe_optimizers(trainer.lightning_module, self.optimizers, self.lr_scheduler_configs)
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
        self._control.negotiate(Op.SET_UP)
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
        return f"<{import_advice(self)}>"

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


_OWN_KEYS = (
    "format_version",
    "omitted",
    rank_states.KEY,
    rank_states.LISTED_KEY,
    names.OPTIMIZED_NAMES,
    names.OPTIMIZER_CLASSES,
)


class CheckpointingStrategy(BaseStrategy):
    """
    Args:
        state_dict_type: "full" saves an ordinary Lightning file from rank 0. "sharded" saves a
            `torch.distributed.checkpoint` folder, to which every rank writes its share.
        save_trainable_only: Whether to leave out the parameters that have been frozen all along.
        async_save: Whether to write in the background, from a copy in host memory.
    """

    _shards_weights = False
    """If so, a checkpoint's weights are loaded after `setup`, when each rank needs only its share."""

    def __init__(
        self,
        *,
        state_dict_type: str = "full",
        save_trainable_only: bool = False,
        async_save: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._saves_folders = (
            _values.one_of("state_dict_type", state_dict_type, ("full", "sharded")) != "full"
        )
        self._save_trainable_only = _values.flag("save_trainable_only", save_trainable_only)
        self._async_save = _values.flag("async_save", async_save)
        self._uninitialised: list[str] = []
        """Set during `setup`: the tensors from the meta device that only a checkpoint can fill."""
        self._store = CheckpointStore()
        self._before_setup = False
        self._opened = ""
        self._put_off: tuple[Mapping[str, Any], bool] | None = None
        self._saved_ranks: list[Any] = []
        self._replay: Replay | None = None
        self._trained: set[str] = set()
        self._omitted: dict[str, float | None] = {}

    # What subclasses supply. A *leaf* is a tensor that is whole, a `DTensor` or a `Piece`. The local views
    # are taken on all ranks and do not communicate; the loaders get whole tensors that are read on use.

    def _before_saving(self) -> None:
        """Called on all ranks, after a meeting."""

    def _ranks_have_equal_weights(self) -> bool:
        """Whether a difference between their copies would be the doing of user code."""
        return True

    def _is_sharded(self, optimizer: Optimizer) -> bool:
        return False

    def _is_sharded_weight(self, tensor: Tensor) -> bool:
        return unit_of(tensor) is not None

    def _local_weights(self) -> dict[str, Any]:
        """The module's state dict with leaves, under the same keys on every rank."""
        return self._module.state_dict()

    def _local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's state dict with leaves. It may lack the parameters that other ranks hold."""
        return optimizer.state_dict()

    def _local_extras(self) -> dict[str, Any]:
        """What else an exact resume needs."""
        return {}

    def _load_weights(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        self._module.load_state_dict(state_dict, strict=strict)

    def _load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        optimizer.load_state_dict(
            map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, state_dict)
        )
        optimizers_to_device([optimizer], self.root_device)

    def _load_extras(self, extras: dict[str, Any]) -> None:
        """Called before the optimizers' states are loaded. Another strategy's may be different, or empty."""

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        return super()._common_settings(trainer) | {
            "state_dict_type": "sharded" if self._saves_folders else "full",
            "save_trainable_only": self._save_trainable_only,
            "async_save": self._async_save,
        }

    @override
    def setup_environment(self) -> None:
        if self._saves_folders and is_custom(self.checkpoint_io):
            raise ValueError(
                f'`state_dict_type="sharded"` cannot write through {type(self.checkpoint_io).__name__}. Use '
                '"full", or drop the plugin: fsspec paths and `async_save=True` work without one.'
            )
        super().setup_environment()
        self._before_setup, self._put_off, self._saved_ranks = True, None, []

    @override
    def setup(self, trainer: Trainer) -> None:
        self._uninitialised = []
        super().setup(trainer)
        self._before_setup = False
        put_off, self._put_off = self._put_off, None
        require_filled(self._module, self._uninitialised, put_off[0]["state_dict"] if put_off else ())
        if put_off:
            self.load_model_state_dict(*put_off)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if self._saved_ranks:
            resume_ranks(trainer, self._saved_ranks, self._undo)
        own = self._saved_ranks[self.global_rank] if len(self._saved_ranks) == self.world_size else {}
        self._replay = Replay(trainer, own.get("replay"), self._undo)
        self._undo.callback(setattr, self, "_replay", None)
        self._note_trained()
        keep_last_link_whole(trainer, self._store, self._undo)
        if self._async_save:
            self._negotiated_control(Op.SET_UP)
            self._store.open_background(self._timeout)
            self._store.keep_callbacks_in_order(trainer, self._undo)
        if self.is_global_zero and not self._saves_folders:
            warn_if_too_large(self._module, self._save_trainable_only)

    @override
    def teardown(self) -> None:
        try:
            if self._store.has_background and not self._failed:
                self._store.wait()
                self.barrier()
        finally:
            self._store.close()
        super().teardown()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        control = self._negotiated_control(Op.SAVE_CHECKPOINT)
        if not isinstance(control, Alone):
            self._before_saving()
            if self._ranks_have_equal_weights():
                compare_weights(self._module, control)
        self._store.wait()  # so that only one copy of the state is in memory
        weights = names.rename(self._local_weights(), names.plain_name)
        first_names = names.first_names(self._module)
        weights.update(
            {n: weights[first] for n, first in first_names.items() if n in weights and first in weights}
        )
        if self._save_trainable_only:
            self._note_trained(control)
            untrained = [n for n, first in first_names.items() if n in weights and first not in self._trained]
            self._omitted = sample_frozen({name: weights.pop(name) for name in untrained}, control)
        return weights if self._saves_folders else self._store.gather(weights, control)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._is_opaque(optimizer):
            return self._opaque_state(unwrap(optimizer))
        if self._saves_folders:
            return self._local_optimizer_state(unwrap(optimizer))
        control = self._negotiated_control(Op.SAVE_CHECKPOINT)
        packed = self._store.gather(self._local_optimizer_state(unwrap(optimizer)), control)
        if "state" in packed and all(isinstance(key, int) for key in packed["state"]):
            packed["state"] = dict(sorted(packed["state"].items()))
        return packed

    def _is_opaque(self, optimizer: Optimizer) -> bool:
        """Whether its state dict is saved from rank 0 and loaded as it is, as under stock DDP."""
        return has_own_format(unwrap(optimizer)) and not self._is_sharded(unwrap(optimizer))

    def _opaque_state(self, optimizer: Any) -> dict[str, Any]:
        control = self._negotiated_control(Op.SAVE_CHECKPOINT)
        if hasattr(optimizer, "consolidate_state_dict"):  # torch's `ZeroRedundancyOptimizer`
            optimizer.consolidate_state_dict()
        packed = on_rank_zero(control, "taking an optimizer's state", optimizer.state_dict)
        if not self._saves_folders:
            return packed or {}
        return {"state": {}, "param_groups": [], **({names.OPAQUE: packed} if control.rank == 0 else {})}

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None and not is_custom(self.checkpoint_io):
            raise TypeError("`storage_options` needs a custom `CheckpointIO`, which says what they mean.")
        self._copy_strays(checkpoint)
        control, module = self._negotiated_control(Op.SAVE_CHECKPOINT), self._module
        trainer = module._trainer  # None in a process that has only started the ranks
        self._store.wait()
        private: dict[str, Any] = {"format_version": FORMAT_VERSION, "omitted": self._omitted}
        extras, preempted = {}, bool(control.agreed_notices & PREEMPTION)
        if "optimizer_states" in checkpoint:
            extras = names.rename_extras(self._local_extras(), self._plain_names())
            private[names.OPTIMIZED_NAMES] = [
                names.optimized_names(module, unwrap(o)) for o in self.optimizers
            ]
            private[names.OPTIMIZER_CLASSES] = [names.class_names(unwrap(o)) for o in self.optimizers]
            if trainer is not None and control.world_size == self.world_size:
                own = capture_rank(trainer, checkpoint)
                if preempted and self._replay is not None:
                    own["replay"] = self._replay.state_dict()
                extras[rank_states.KEY] = rank_states.as_row(own, control)
        checkpoint[PRIVATE_KEY] = private
        # After an error or a signal the process may end at any moment.
        url, now = control.share((str(filepath), preempted or (trainer is not None and trainer.interrupted)))
        if self._saves_folders:
            self._store.save_folder(checkpoint, extras, url, control, now)
        else:
            private.update(self._store.gather(extras, control))
            self._store.save_file(checkpoint, url, self.checkpoint_io, storage_options, control, now)

    @override
    def remove_checkpoint(self, filepath: Path) -> None:
        if self.is_global_zero:
            self._store.after_saves(partial(self.checkpoint_io.remove_checkpoint, filepath))

    @override
    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._opened = str(checkpoint_path)
        self._store.wait()
        control = self._negotiated_control(Op.LOAD_CHECKPOINT)
        return self._store.load(self._opened, self.checkpoint_io, weights_only, control)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, private = self._module, checkpoint.get(PRIVATE_KEY, {})
        if self._before_setup:
            self._saved_ranks = rank_states.read(private, self.global_rank)
            if self._shards_weights or has_meta_tensors(module):
                # `WeightAveraging` is about to load the weights in training over the averaged ones.
                averaging = any(isinstance(c, WeightAveraging) for c in module.trainer.callbacks)  # type: ignore[attr-defined]
                key = (
                    "current_model_state"
                    if averaging and "current_model_state" in checkpoint
                    else "state_dict"
                )
                self._put_off = ({**checkpoint, "state_dict": checkpoint[key]}, strict)
                return
        omitted, saved = private.get("omitted", {}), checkpoint["state_dict"]
        live = module.state_dict() if self._before_setup else self._local_weights()
        with self._naming_a_mismatch():
            weights = match_weights(saved, live, module, strict, omitted)
            if omitted and strict:
                control = self._negotiated_control(Op.SET_UP)
                together(control, "loading", lambda: require_same_frozen(omitted, live, control.rank))
        if omitted:  # what the checkpoint has was trained, even if it is frozen now
            self._trained.update(map(names.plain_name, saved))
        self._load_weights(weights, strict and not omitted)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers, states = list(map(unwrap, self.optimizers)), checkpoint["optimizer_states"]
        private = checkpoint.get(PRIVATE_KEY, {})
        saved_names = dict(enumerate(private.get(names.OPTIMIZED_NAMES, [])))
        with self._naming_a_mismatch():
            if states and len(states) != len(optimizers):  # a hook empties the list to start afresh
                raise CheckpointError(f"it has {len(states)} optimizers, and this run has {len(optimizers)}.")
            classes = private.get(names.OPTIMIZER_CLASSES, []) if states else []
            for saved_class, optimizer in zip(classes, optimizers, strict=False):
                require_same_class(saved_class, optimizer)
            states = [
                state
                if self._is_opaque(optimizers[number])
                else match_optimizer(state, saved_names.get(number), optimizers[number], self._module)
                for number, state in enumerate(states)
            ]
        extras = {key: value for key, value in private.items() if key not in _OWN_KEYS}
        self._load_extras(names.rename_extras(extras, {v: k for k, v in self._plain_names().items()}))
        for optimizer, state in zip(optimizers, states, strict=False):
            self._load_optimizer_state(optimizer, state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_replay": None}

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _negotiated_control(self, op: Op) -> ControlPlane:
        if self._control is None or not dist.is_initialized():
            return Alone()
        if self.lightning_module is not None:
            commit_edits(self.lightning_module)
        self._negotiate(op)
        self._control.patience = None  # all ranks are here, and writing takes as long as it takes
        return self._control

    def _copy_strays(self, checkpoint: dict[str, Any]) -> None:
        if self._shards_weights and (self.is_global_zero or self._saves_folders):
            copy_strays(checkpoint, self._is_sharded_weight)

    def _plain_names(self) -> dict[str, str]:
        return {name: names.plain_name(name) for name, _ in self._module.named_parameters()}

    def _note_trained(self, control: ControlPlane | None = None) -> None:
        """A parameter that is frozen now may have been trained: earlier, or between two toggles."""
        named = {names.plain_name(name): param for name, param in self._module.named_parameters()}
        self._trained.update(name for name, param in named.items() if param.requires_grad)
        if control is None:
            return
        for optimizer in map(unwrap, self.optimizers):
            optimized = names.optimized_names(self._module, optimizer)
            if self._is_opaque(optimizer):
                self._trained.update(optimized)
                continue
            packed = self._local_optimizer_state(optimizer)
            stepped = control.maximum([key in packed["state"] for key in names.keys_of(packed)])
            self._trained.update(name for name, flag in zip(optimized, stepped, strict=True) if flag)

    @contextmanager
    def _naming_a_mismatch(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"The checkpoint '{self._opened}' does not fit: {error}") from None
