"""`BaseStrategy`, with what all our strategies share: arguments, process groups, set-up and collectives."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
)
from lightning_dp._compat.namespaces import import_advice
from lightning_dp._compat.patches import override_on, patch
from lightning_dp._values import NoneWord
from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.checkpoint.collective import Alone
from lightning_dp.comm import groups
from lightning_dp.comm.control import TIMEOUT_BETWEEN_RUNS, ControlPlane, Op, Request
from lightning_dp.comm.groups import Groups
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.sockets import LOOPBACK
from lightning_dp.comm.streams import keeping_threads
from lightning_dp.comm.topology import connect, connected_peers, connecting_on_demand
from lightning_dp.comm.transport import Traffic, Transport
from lightning_dp.comm.user_collectives import before_collectives, has_listener
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.interop.module_copies import stop_hiding
from lightning_dp.engine.interop.writes import EarlierViews, sharing_writes
from lightning_dp.engine.quantised.blocks import BlockGatherer
from lightning_dp.engine.quantised.module import (
    move_quantised,
    quantised_held_whole,
    share_quantised,
    unshard_quantised,
)
from lightning_dp.engine.quantised.weights import without_quantised
from lightning_dp.engine.registry import (
    describe,
    describe_model,
    ignored_ids,
    parameters_of,
    require_same,
    shared_tensors,
)
from lightning_dp.engine.zero3.module import commit_edits, gathered, is_held_whole, make_whole
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.loop import hooks
from lightning_dp.loop.batchnorm import enable_cpu_sync_batchnorm
from lightning_dp.loop.checkpoint_paths import find_complete_checkpoints
from lightning_dp.loop.checkpointing import Checkpointer, TrainingState
from lightning_dp.loop.launchers import ProcessLauncher, ScriptLauncher, check_slots
from lightning_dp.loop.loader_workers import LoaderWorkers
from lightning_dp.loop.lockstep import keep_in_step
from lightning_dp.loop.precision import adapt_precision, check_plugin, unwrap
from lightning_dp.loop.stopping import defer_signals, hold_requeue_signal, save_signal
from lightning_dp.loop.supervision import Supervisor, refuse_to_save
from lightning_dp.loop.uneven import agree_on_epoch_length
from lightning_dp.model.after_run import ShardedInPlace, sharded_models_in
from lightning_dp.model.policies import Policy, check_policy, recompute_in_backward, select_modules
from lightning_dp.strategies import arguments

_T = TypeVar("_T")
_PATIENCE_AFTER_AN_ERROR = timedelta(seconds=20)
_between_runs = ExitStack()


class BaseStrategy(DDPStrategy):
    """The base of all our strategies. Lightning needs a `DDPStrategy` for samplers and compiled models.

    Lightning calls `setup_environment`, which opens the process groups and the control plane, then `setup`,
    and at the end `teardown`, which closes `_undo`. A subclass places the model in `_set_up_model`, and
    describes what its ranks hold in a `TrainingState`.

    Args:
        transport: How tensors travel: "native" uses the backend's collectives, "p2p" sends and receives, and
            "shared_memory" is for CPU ranks on one host. "auto" picks the fastest. Buffers under 128 KiB and
            compressed gradients do not use shared memory.
        activation_checkpointing_policy: The modules to recompute in backward: classes, class names, or
            one of torch's FSDP wrap policies.
        exact_evaluation: Whether validation and test count each sample once. Lightning's sampler repeats a
            few so that the ranks get equal shares.
        state_dict_type: "full" saves an ordinary Lightning file from rank 0. "sharded" saves a
            `torch.distributed.checkpoint` folder, to which every rank writes its shards. Loading detects the
            format.
        save_trainable_only: Whether checkpoints leave out the parameters that have been frozen all along.
        async_save: Whether checkpoints are written in the background, from a copy in host memory. Saves after
            an exception or a signal, and outside `fit`, are not.
        timeout: How long a rank waits for the others, as a `timedelta` or in seconds. It also bounds a
            background save. Under DiLoCo it must be longer than a round.
        process_group_backend: The backend of `torch.distributed`; NCCL on GPUs and Gloo on CPUs by default.
        start_method: How ranks are started, unless `torchrun` or SLURM has started them: "popen", "spawn",
            "fork" or "forkserver".
        accelerator: As for Lightning's strategies. The Trainer sets it.
        parallel_devices: As for Lightning's strategies. The Trainer sets it from `devices`.
        cluster_environment: Lightning's plugin that tells ranks and addresses. The Trainer detects one.
        checkpoint_io: Lightning's plugin that writes full checkpoints, if not to an ordinary file. It is
            refused for sharded ones.
        precision_plugin: As for Lightning's strategies. The Trainer sets it from `precision`.
        **kwargs: The other arguments of Lightning's `DDPStrategy`, so that its configs load.
            `find_unused_parameters`, `gradient_as_bucket_view` and `static_graph` are accepted and never
            needed. One that would change the result raises an error that names its replacement.
    """

    _state_class = TrainingState
    _is_zero3 = False
    _shards_state = False
    _listen_address: str | None = None
    """The address for our own connections, if one is prescribed."""
    _control: ControlPlane | None = None
    _gradients_of: Callable[[Optimizer | None], LocalGradients] | None = None
    """Set while fitting."""
    _quantised: BlockGatherer | None = None
    """Set once the strategy has sharded quantised weights."""
    _earlier_views = EarlierViews()
    _all_raised_alike = False
    """If so, the run has failed, but every collective that this rank has launched will end."""

    def __init__(
        self,
        *,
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
        arguments.reject_unknown(type(self), kwargs.keys())
        arguments.check_stock_arguments(**kwargs)
        activation_checkpointing_policy = _values.optional(activation_checkpointing_policy)
        backend = _values.optional(process_group_backend)
        if backend is not None and ":" not in str(backend):
            available = [name for name in dist.Backend.backend_list if dist.is_backend_available(name)]
            backend = _values.one_of("process_group_backend", str(backend), available)
        check_policy("activation_checkpointing_policy", activation_checkpointing_policy)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=backend,
            timeout=None if _values.optional(timeout) is None else _values.duration("timeout", timeout),
            start_method=_values.one_of(
                "start_method", start_method, ("popen", "spawn", "fork", "forkserver")
            ),
        )
        self.traffic = Traffic()
        """Counters of what this rank has sent for gradients and weights, and of how long it has waited."""
        self._transport_name = _values.one_of("transport", transport, ("auto", *groups.TRANSPORTS))
        self._recompute_policy = activation_checkpointing_policy
        self._exact_evaluation = _values.flag("exact_evaluation", exact_evaluation)
        self._state = self._state_class(self)
        self._checkpointer = Checkpointer(
            self, self._state, self._negotiated_control, state_dict_type, save_trainable_only, async_save
        )
        self._uninitialised: list[str] = []
        """Set during `setup`: the tensors from the meta device that only a checkpoint can fill."""
        self._transport: Transport | None = None
        self._undo = ExitStack()
        self._failed = False
        self._supervisor: Supervisor | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        arguments.document_inherited(cls)

    @property
    def has_batch(self) -> bool:
        """False in a step for which this rank has no data, when batch hooks get an earlier batch again."""
        return self._control is None or not self._control.idle

    @torch.compiler.disable
    def gradient_norm(self, optimizer: Optimizer | None = None, norm_type: float = 2.0) -> Tensor:
        """Return the norm of the averaged gradients, of one optimizer or of all, without gathering them.

        Call it on every rank, for example in `on_before_optimizer_step`. Under DiLoCo it covers one replica.
        """
        if self._gradients_of is None:
            raise RuntimeError("`gradient_norm` is available only during `fit`.")
        gradients = self._gradients_of(None if optimizer is None else unwrap(optimizer))
        return gradients.norm(float(norm_type)).float()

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
        if self._state.ranks_share_one_model:
            self._negotiate(Op.FULL_PARAMETERS)
        elif self._is_zero3:
            self.barrier()
        with ExitStack() as stack:
            self._finish_gathers()
            stack.enter_context(quantised_held_whole(module))
            stack.enter_context(gathered(module))
            for sharded in sharded_models_in(module):
                stack.enter_context(sharded.held_whole(module))
            if self._state.ranks_share_one_model and self._control is not None and dist.is_initialized():
                per_rank = ignored_ids(module if root is None else root)
                stack.enter_context(sharing_writes(module, per_rank, self._control, self.root_device))
            yield

    def _finish_gathers(self) -> None:
        """Wait for the all-gathers that the last optimizer step has started."""

    # Set-up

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
        """Run `fit` or the like on one rank. The launcher calls this, which sees errors before any hook."""
        outer, supervisor = self._supervisor, Supervisor(trainer)
        self._supervisor = supervisor
        try:
            if outer is None:
                supervisor.undo.enter_context(keeping_threads())
            find_complete_checkpoints(trainer, supervisor.undo)
            signals = {signal.SIGTERM, save_signal(trainer) or signal.SIGTERM}
            return supervisor.run(partial(LoaderWorkers(signals, supervisor.undo).run_and_report_deaths, run))
        finally:
            self._supervisor, self._all_raised_alike = outer, supervisor.all_raised_alike
            if supervisor.fatal_cause is not None:
                self._failed = True
                refuse_to_save(trainer, "the ranks did not all stop at the same place", self._undo)

    @override
    def setup_distributed(self) -> None:
        is_new, world_size = not dist.is_initialized(), self.num_nodes * self.num_processes
        with ExitStack() as meanwhile:
            if groups.store_outlives_ranks():
                patch(dist, "init_process_group", groups.init_on_unused_keys, meanwhile)
            timeout = groups.device_timeout(self._timeout, self._get_process_group_backend())
            override_on(self, "_timeout", timeout, meanwhile)
            meanwhile.enter_context(connecting_on_demand(world_size))
            super().setup_distributed()
        if is_new:
            connect(dist.group.WORLD, connected_peers(dist.get_rank(), dist.get_world_size()))
        own = self._open_groups()
        if self._control is None or self._control.group is not own.control:
            self._control = ControlPlane(own.control, own.device)
            self._transport = groups.open_transport(
                self._transport_name, own.data, self.root_device, self.traffic
            )

    @override
    def setup_environment(self) -> None:
        self._checkpointer.begin_run()
        super().setup_environment()
        trainer, control = self._module.trainer, self._plane
        control.notices = control.agreed_notices = 0
        control.patience = None
        self._watch_peers(trainer)
        self._require_same("settings", arguments.describe_values(self._common_settings(trainer)))
        control.consistency.forget()
        self._connect_directly(control)
        self._negotiate_user_collectives()
        agree_on_epoch_length(trainer, control, self._undo)

    def _negotiate_user_collectives(self) -> None:
        """Negotiate before each collective of user code, so that a waiting rank still runs its handlers."""
        control, world = self._control, dist.group.WORLD
        assert control is not None and world is not None
        if control.world_size > 1 and (self._state.ranks_share_one_model or has_listener(world)):
            negotiate = partial(control.negotiate, Op.CALL_TO_TORCH_DISTRIBUTED)
            listener = negotiate if self._state.ranks_share_one_model else lambda: None
            before_collectives(world, listener, self._undo)

    def _keep_negotiating(self) -> None:
        """Keep negotiating before users' collectives while a model stays sharded. All ranks call it."""
        control, is_in_step = self._control, self._state.ranks_share_one_model and not self._failed
        if control is not None and control.world_size > 1 and is_in_step:
            _between_runs.close()
            plane = ControlPlane(control.group, control.device_group)  # which keeps no model alive
            negotiate = partial(plane.negotiate, Op.CALL_TO_TORCH_DISTRIBUTED)
            before_collectives(control.device_group, negotiate, _between_runs)

    def _connect_directly(self, control: ControlPlane) -> None:
        """Have `control` negotiate through sockets of its own. Its ranks call it after a negotiation."""
        control.connect_directly(self._listen_address or (LOOPBACK if self.num_nodes == 1 else None))

    def _watch_peers(self, trainer: Trainer) -> None:
        """End this run, naming the cause, if another rank of the control plane fails."""
        if self._supervisor is not None and self._control is not None:
            hold_requeue_signal(trainer, self._control, self._supervisor.undo)
            self._supervisor.watch(self._control, self._progress(trainer), self._listen_address)

    def _progress(self, trainer: Trainer) -> Callable[[], Sequence[int]]:
        """Return the counters by which the watchdog tells whether ranks have failed at the same place."""
        assert self._control is not None and self._transport is not None
        control, traffic = self._control, self._transport.traffic
        return lambda: (control.negotiations, traffic.collectives)

    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        """Return the settings that must be equal on all ranks, under the names that users know."""
        return arguments.common_settings(self, trainer) | self._checkpointer.settings

    def _require_same(self, what: str, descriptions: list[str]) -> None:
        if self._negotiate(Op.SET_UP):
            require_same(self._plane, what, descriptions)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        described = arguments.describe_optimizers(
            trainer.lightning_module, self.optimizers, self.lr_scheduler_configs
        )
        self._require_same("parameters or optimizers", described)

    def _open_groups(self) -> Groups:
        """Open the process groups of the ranks that step together."""
        return groups.open_groups(dist.group.WORLD, self._timeout)

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None and self._control is not None
        self._failed, self._control.patience, self._uninitialised = False, None, []
        self.accelerator.setup(trainer)
        commit_edits(self.model)
        if not self._takes_over_units() or is_held_whole(self.model):
            make_whole(self.model)
        for sharded in sharded_models_in(self.model):
            if not self._reuses(sharded):
                sharded.make_whole()
        if not self._state.shards_weights:
            unshard_quantised(self.model)
        self._undo.callback(stop_hiding, self.model)
        if trainer.state.fn == TrainerFn.FITTING:
            if self._layer_sync is not None:
                self.model = self._layer_sync.apply(self.model)
            if self.root_device.type == "cpu":
                enable_cpu_sync_batchnorm(self.model, self._undo)
            if self._recompute_policy is not None:
                argument = "activation_checkpointing_policy"
                recompute_in_backward(
                    select_modules(argument, self._recompute_policy, self.model), self._undo
                )
        override_on(self, "_earlier_views", EarlierViews(), self._undo)
        if self._shards_state:
            self._earlier_views.note(self.model)
        self._set_up_model(trainer, self.model)
        if trainer.state.fn == TrainerFn.FITTING:
            self._earlier_views.warn_if_kept(self.model)
        self._keep_in_step(trainer)
        self._defer_signals(trainer)
        self._checkpointer.finish_setup(trainer, self._uninitialised, self._undo)

    def _takes_over_units(self) -> bool:
        """Whether this run can start from the model's ZeRO-3 shards, without making the model whole."""
        return self._is_zero3

    def _reuses(self, sharded: ShardedInPlace) -> bool:
        """Whether this run takes over a model that `fully_shard` has sharded, as it is."""
        return False

    def _defer_signals(self, trainer: Trainer) -> None:
        """Have all ranks of the control plane act on SIGTERM and the requeue signal after the same step."""
        defer_signals(trainer, self._plane, self._undo)

    def _keep_in_step(self, trainer: Trainer) -> None:
        """Make all ranks run the same iterations of Lightning's loops, whatever data and logs each has."""
        keep_in_step(trainer, self._plane, self._exact_evaluation, self._undo)

    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        """Place the model and, when fitting, create the optimizers."""
        raise NotImplementedError

    def _expose_gradients(self, gradients_of: Callable[[Optimizer | None], LocalGradients]) -> None:
        """Have clipping, unscaling and `gradient_norm` work on what `gradients_of` returns, for this fit."""
        override_on(self, "_gradients_of", gradients_of, self._undo)
        adapt_precision(self.precision_plugin, gradients_of, self._undo)

    def _whole_gradients(self, optimizer: Optimizer | None) -> LocalGradients:
        """Return the gradients of a rank that has them whole, and needs no other rank to clip them."""
        assert self._transport is not None
        params = self._module.parameters() if optimizer is None else parameters_of(optimizer)
        gradients = []
        for param in dict.fromkeys(params):
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()
                gradients.append(param.grad._values())
            elif param.grad is not None:
                gradients.append(param.grad)
        return LocalGradients(self._transport, replicated=gradients)

    def _multiply_gradients(self, params: list[Tensor], factor: Tensor) -> None:
        """Multiply what this rank has accumulated, without communicating. Call it between backwards."""
        raise NotImplementedError

    def _broadcast_model(self, model: nn.Module, buffers: bool) -> None:
        share_quantised(model, self._plane, self.root_device, self.precision_plugin.precision)
        tensors = shared_tensors(model, buffers)
        self._plane.negotiate(Op.SET_UP)
        require_same(self._plane, "models", describe_model(tensors))
        whole = (tensor for _, tensor in tensors if unit_of(tensor) is None)
        broadcast_tensors(whole, self._plane.device_group, self.root_device)

    def _quantised_gatherer(self, control: ControlPlane) -> BlockGatherer:
        """Return the gatherer of this run's quantised weights. A model without any never asks for it."""
        if self._quantised is None or self._quantised.control is not control:
            self._quantised = BlockGatherer(control, read_shard)
        gatherer = self._quantised

        def training_step(step: hooks.Method, /, *args: Any, **kwargs: Any) -> Any:
            gatherer.begin_pass("train")
            return step(*args, **kwargs)

        def post_backward(proceed: hooks.Method, closure_loss: Tensor) -> None:
            gatherer.release()
            proceed(closure_loss)

        if not gatherer.is_running:
            patience = min(TIMEOUT_BETWEEN_RUNS, self._timeout or TIMEOUT_BETWEEN_RUNS)
            self._undo.enter_context(gatherer.running(patience))
            hooks.wrap(self, "training_step", "quantised", training_step, self._undo)
            hooks.wrap(self, "post_backward", "quantised", post_backward, self._undo)
        return gatherer

    # Lightning's three kinds of evaluation step are the same to a strategy.

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate_and_release("validate", partial(super().validation_step, *args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate_and_release("test", partial(super().test_step, *args, **kwargs))

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate_and_release("predict", partial(super().predict_step, *args, **kwargs))

    def _evaluate_and_release(self, kind: str, step: Callable[[], Any]) -> Any:
        if self._quantised is None:
            return self._evaluate(kind, step)
        self._quantised.begin_pass(kind)
        output = self._evaluate(kind, step)
        self._quantised.release()
        return output

    def _evaluate(self, kind: str, step: Callable[[], Any]) -> Any:
        return step()

    # Lightning's collectives. Each begins with a negotiation, so a rank that waits in one still runs its
    # handlers for the others, and ranks that are out of step get an error and not a hang.

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._negotiate(Op.BARRIER)

    @override
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if not self._negotiate(Op.BROADCAST):
            return super().broadcast(obj, src)
        box = [obj]
        dist.broadcast_object_list(box, src, group=self._plane.group)
        return box[0]

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if isinstance(tensor, Tensor) and group in (None, dist.group.WORLD):
            self._negotiate_shapes(Op.REDUCE, tensor)
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group in (None, dist.group.WORLD):
            self._negotiate_shapes(Op.ALL_GATHER, tensor)
        return super().all_gather(tensor, group, sync_grads)

    @torch.compiler.disable
    def _negotiate(self, op: Op, detail: int = 0) -> list[Request]:
        """Negotiate with the other ranks, if they have been started."""
        if self._control is None or not dist.is_initialized():
            return []
        self._shorten_patience_after_an_error()
        return self._control.negotiate(op, detail=detail)

    @torch.compiler.disable
    def _negotiate_shapes(self, op: Op, tensor: Tensor) -> None:
        """Also compare shapes, since a backend that gets unequal ones aborts, hangs or returns garbage."""
        requests = self._negotiate(op, hash((*tensor.shape, tensor.itemsize)))
        if len({request.detail for request in requests}) > 1:
            what = f"tensors for `{op.name.lower()}`, which needs equal shapes"
            require_same(self._plane, what, [describe("tensor", tensor)])

    def _shorten_patience_after_an_error(self) -> None:
        """After an error, a callback may save on one rank only. That rank must not wait for the timeout."""
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        if self._control is not None:
            interrupted = trainer is not None and trainer.interrupted
            self._control.patience = _PATIENCE_AFTER_AN_ERROR if interrupted else None

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._checkpointer.lightning_module_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._checkpointer.optimizer_state(optimizer)

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        self._checkpointer.save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: Path) -> None:
        self._checkpointer.remove_checkpoint(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        return self._checkpointer.load_checkpoint(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._checkpointer.load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpointer.load_optimizer_state_dict(checkpoint)

    def _negotiated_control(self, op: Op) -> ControlPlane:
        """Wait for the ranks that take part in a checkpoint, and return their control plane."""
        if self._control is None or not dist.is_initialized():
            return Alone()
        if self.lightning_module is not None:
            commit_edits(self.lightning_module)
        self._negotiate(op)
        self._control.patience = None  # all ranks are here, and writing takes as long as it takes
        return self._control

    def _whole_state_dict(self, trainer: Trainer) -> AbstractContextManager[object]:
        """Return a context in which rank 0 can send `state_dict()` to the process that spawned the ranks."""
        if trainer.state.fn == TrainerFn.FITTING:
            unshard_quantised(self._module)
        return nullcontext()

    # The end of a run

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    @override
    def teardown(self) -> None:
        self._checkpointer.end_run(self._failed)
        self._undo.close()
        module = self.lightning_module
        if module is None or "cpu" in vars(module):  # A sharded model stays on its device.
            return super().teardown()
        move_quantised(module, torch.device("cpu"))
        with without_quantised(module):
            super().teardown()

    @property
    def _module(self) -> LightningModule:
        return self._state.module

    @property
    def _plane(self) -> ControlPlane:
        assert self._control is not None
        return self._control

    def __repr__(self) -> str:
        """A Trainer of the other namespace shows only this when it rejects the strategy."""
        return f"<{import_advice(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out process groups, threads and sharded optimizers. `setup` makes new ones."""
        return {
            **super().__getstate__(),
            **({"_optimizers": [], "lr_scheduler_configs": []} if self._shards_state else {}),
            **dict.fromkeys(("_control", "_transport", "_supervisor", "_gradients_of", "_quantised")),
            "_undo": ExitStack(),
        }
