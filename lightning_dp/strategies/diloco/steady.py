"""DiLoCo with a fixed set of replicas, all of which take part in every round."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.checkpoint.format import PRIVATE_KEY
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.groups import Groups
from lightning_dp.comm.transport import Traffic
from lightning_dp.comm.trees import leaves
from lightning_dp.engine.step import Stepper
from lightning_dp.replicas.groups import ReplicaGroups, open_replica_groups
from lightning_dp.replicas.link import Link
from lightning_dp.replicas.outer import Settings
from lightning_dp.replicas.rounds import Rounds
from lightning_dp.replicas.saving import resume_rounds, rounds_state
from lightning_dp.replicas.weights import ReplicaWeights
from lightning_dp.strategies._lightning import Trainer, TrainerFn
from lightning_dp.strategies.diloco import inner_state
from lightning_dp.strategies.diloco.decisions import Decisions
from lightning_dp.strategies.diloco.replica import ReplicaStrategy
from lightning_dp.strategies.diloco.run import BaseRun, Run
from lightning_dp.strategies.diloco.turns import LoopPlane, keep_replicas_in_step
from lightning_dp.strategies.precision import unwrap
from lightning_dp.strategies.signals import hold_requeue_signal

KEY = "diloco"


class SteadyStrategy(ReplicaStrategy):
    _round_settings: Settings

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.inner_traffic = Traffic()
        """What this rank has sent within its replica. `traffic` is what it has sent to the others."""
        self._groups: ReplicaGroups | None = None
        self._link: Link | None = None
        self._run: BaseRun[Any, Any] | None = None

    @property
    def fragment_parameters(self) -> list[list[str]]:
        """The parameters of each fragment by name, in the order of their turns, once training has begun."""
        fragments = self._run.rounds.fragments if isinstance(self._run, Run) else []
        return [[name for part in fragment.parts for name in part.owners] for fragment in fragments]

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """Hold the global model in the module, as validation does. Enter it on every rank, between steps."""
        with nullcontext() if self._run is None else self._run.global_model():
            yield

    # Set-up. `_control` is the world's plane; the engine has the replica's, from the pager.

    def _require_whole_replicas(self) -> None:
        if self.world_size % self.replica_size:
            raise ValueError(
                f"`replica_size={self.replica_size}` does not divide the {self.world_size} ranks. "
                "Change it, or `Trainer(devices=..., num_nodes=...)`."
            )

    @override
    def _open_groups(self) -> Groups:
        self._require_whole_replicas()
        self._groups = open_replica_groups(dist.group.WORLD, self.replica_size, self._timeout)
        return self._groups.inside

    @override
    def setup_distributed(self) -> None:
        world = self._control
        self._control = replica = world.replica if isinstance(world, LoopPlane) else None
        super().setup_distributed()
        assert self._control is not None and self._transport is not None and self._groups is not None
        self._transport.traffic = self.inner_traffic
        if not isinstance(world, LoopPlane) or self._control is not replica:
            world = LoopPlane(self._groups.world, self._control)
            self._link = Link(world, self._groups.counterparts, self._transport_name, self.traffic)
        self._control = world
        world.begin_run()

    @override
    def _watch_peers(self, trainer: Trainer) -> None:
        """Between rounds only the count of batches tells whether ranks have failed at the same place."""
        world, batches = self._world, trainer.fit_loop.epoch_loop.batch_progress
        if self._supervisor is not None:
            hold_requeue_signal(trainer, world, self._supervisor.undo)
            self._supervisor.watch(world, lambda: astuple(batches.total))

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        own = vars(replace(self._round_settings, codec=None)) | {
            "compression": repr(self._round_settings.codec)
        }
        return super()._common_settings(trainer) | own

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        assert self._groups is not None
        keep_replicas_in_step(trainer, self._world, self._exact_evaluation, self._undo)
        if self._pages_weights:  # what is sharded as it is built has been shared within the replica only
            self._new_rounds().copy_first_replica()
        if trainer.state.fn == TrainerFn.FITTING:
            self._run = Run(trainer, self._world, self._new_rounds, self._undo)
            Decisions(trainer, self._world, self._groups.doorbell, self._undo)
            # A validation draws none of training's random numbers here, so a resume must not make up for one.
            self._saved_ranks = [{**saved, "validation_is_due": False} for saved in self._saved_ranks]

    @property
    def _world(self) -> LoopPlane:
        assert isinstance(self._control, LoopPlane)
        return self._control

    def _new_rounds(self) -> Rounds:
        assert self._link is not None
        weights = self._replica_weights(self._world.replica)
        return Rounds(weights, self._link, self._round_settings, self._clean_optimizers)

    def _replica_weights(self, control: ControlPlane) -> ReplicaWeights:
        return ReplicaWeights(
            self._module,
            control,
            self.root_device,
            optimizers=lambda: list(map(unwrap, self.optimizers)),
            buckets=lambda: [] if self._engine is None else self._engine.store.buckets,
            copies=self._averaged_models,
            plain_name=plain_name,
            with_buffers=self._config.sync_buffers,
        )

    def _averaged_models(self) -> dict[str, nn.Module]:
        """Those of `WeightAveraging` and SWA. The mean of the replicas' averages is the global model's."""
        callbacks = enumerate(self._module.trainer.callbacks)  # type: ignore[attr-defined]
        models = {f"<callback {n}>": getattr(callback, "_average_model", None) for n, callback in callbacks}
        return {name: model for name, model in models.items() if isinstance(model, nn.Module)}

    def _clean_optimizers(self) -> None:
        """Moments that are not finite would spoil the replica again in its next step."""
        for optimizer in self.optimizers:
            with Stepper.opened(unwrap(optimizer)):
                for _, value in leaves(list(optimizer.state.values())):
                    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                        value.nan_to_num_(0.0, 0.0, 0.0)

    # Training

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        assert self._run is not None
        self._run.start()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        if self._run is not None and output is not None:
            self._run.has_loss = True
        return output

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._world.replica_is_idle and not self._module.automatic_optimization:
            return closure()  # a replayed batch, whose zero gradients would still move the weights
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    # Checkpoints. They are taken while the module holds the global model.

    @property
    def _is_first_replica(self) -> bool:
        return self.global_rank < self.replica_size

    @override
    def _local_weights(self) -> dict[str, Any]:
        weights = super()._local_weights()
        return weights if self._is_first_replica else inner_state.without_pieces(weights)

    @override
    def _local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        packed = super()._local_optimizer_state(optimizer)
        return packed if self._is_first_replica else {**packed, "state": {}}

    @override
    def _local_extras(self) -> dict[str, Any]:
        engine, run = super()._local_extras(), self._run
        extras = dict(engine) if self._is_first_replica else {}
        if run is not None and run.view is not None and run.rounds.is_started:
            packed = [super(SteadyStrategy, self)._local_optimizer_state(unwrap(o)) for o in self.optimizers]
            inner = inner_state.capture(self._module.trainer, packed, self._is_first_replica)
            inner["engine"] = {key: value for key, value in engine.items() if key != "masters"}
            extras[KEY] = rounds_state(run.rounds, run.view) | {"inner": {self._world.replica_number: inner}}
        return extras

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert isinstance(self._run, Run) and isinstance(checkpoint, dict)
        self._run.forget()
        private = checkpoint.get(PRIVATE_KEY, {})
        saved = private.get(KEY, {}) if checkpoint["optimizer_states"] else {}  # a hook may start afresh
        own = saved and not self._is_first_replica and saved.get("inner", {}).get(self._world.replica_number)
        if own and len(own["groups"]) == len(checkpoint["optimizer_states"]):
            inner_state.substitute(self._module.trainer, checkpoint, saved["inner"][0], own)
            private = {**private, **own["engine"]}
        others = {key: value for key, value in private.items() if key != KEY}
        super().load_optimizer_state_dict({**checkpoint, PRIVATE_KEY: others})
        if (
            saved
            and not resume_rounds(self._run.rounds, saved)
            and saved.get("replaced")
            and self.is_global_zero
        ):
            warnings.warn(
                "The checkpoint was saved in the middle of a round, with other replicas, another schedule or "
                "other weights. All replicas go on from its global model.",
                stacklevel=1,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_groups", "_link", "_run"))}
