"""`ZeROStrategy`: data parallelism with sharded optimizer state, gradients and parameters."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    Trainer,
    TrainerFn,
)
from lightning_dp._compat.patches import override_on
from lightning_dp._values import Count, NoneWord
from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.comm.codecs import Codec, resolve_weight_codec
from lightning_dp.comm.control import TIMEOUT_BETWEEN_RUNS, Op
from lightning_dp.engine.compression import codec_for_stage
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.engine import Engine
from lightning_dp.engine.interop.optimizer_rules import DECLARED_SPLITS
from lightning_dp.engine.offload import OffloadTargets
from lightning_dp.engine.quantised.module import (
    following_quantised,
    has_sharded_components,
    shard_quantised,
    sharding_as_built,
    unshard_quantised,
)
from lightning_dp.engine.quantised.weights import quantised_weights
from lightning_dp.engine.registry import describe_model, shared_tensors
from lightning_dp.engine.zero3.init import Sharder
from lightning_dp.engine.zero3.module import make_whole, units_in
from lightning_dp.engine.zero3.units import Unsharder
from lightning_dp.loop.precision import unwrap
from lightning_dp.model.after_run import optimizers_should_be_whole, weights_fit
from lightning_dp.model.auto_stage import AutoSettings, StageChooser
from lightning_dp.model.free_memory import RankMemory, SpillingTarget
from lightning_dp.model.meta_init import has_meta_tensors, materialise
from lightning_dp.model.policies import Policy, check_policy, find_blocks
from lightning_dp.model.whole_parameters import warn_of_whole_parameters
from lightning_dp.strategies.arguments import taken_by
from lightning_dp.strategies.ddp import EngineStrategy


class ZeROStrategy(EngineStrategy):
    """Trains like DDP, but each rank keeps only its shard of the training state.

    Args:
        stage: 1 shards the optimizer state, 2 also the gradients, 3 also the parameters. "auto" takes,
            for each run, the lowest stage that fits in the free memory, and adds offload if none does. It
            keeps to the offload arguments that are given, and uses the disk only with `offload_dir`.
        activation_share: With `stage="auto"`, the share of the device's free memory that is left for
            activations and everything else that is not the model's state.
        offload_optimizer: Where optimizer state, fp32 masters and gradient shards live: None, "cpu" (or True)
            or "nvme". The step then runs on the CPU.
        offload_parameters: Where parameter shards live at stage 3: None, "cpu" or "nvme".
        offload_dir: The folder for "nvme". Environment variables in it are expanded on each node.
        auto_wrap_policy: The blocks that stage 3 gathers at a time: classes, class names, or one of torch's
            FSDP wrap policies. By default they are the model's repeated layers. Hugging Face's
            `_no_split_modules` is honoured.
        persistence_threshold: At stage 3, parameters with fewer elements stay whole.
        weight_compression: At stage 3, how weights are rounded when training gathers them: "int8", "fp8",
            "int4", "bf16", "fp16" or a codec. Shards, evaluation and checkpoints stay exact. A codec with
            error feedback is refused.
        optimizer_sharding: How an optimizer that is not from `torch.optim` may be divided: "elementwise"
            into even slices, "per_tensor" into whole tensors, "none" not at all. "auto" tries it out on a few
            tensors. One that is found to couple tensors steps unsharded whatever is given here.
        unshard_after_run: Whether stage 3 leaves an ordinary model, whole on every rank, when a run ends.
            With None it does if that fits in the hosts' memory.
    """

    strategy_name = "ldp_zero"
    _chooser: StageChooser | None = None
    """Set during the set-up of a run with `stage="auto"`."""

    def __init__(
        self,
        stage: int | Literal["auto"] = 2,
        *,
        activation_share: float = 0.4,
        offload_optimizer: bool | str | None = None,
        offload_parameters: bool | str | None = None,
        offload_dir: str | Path | None = None,
        auto_wrap_policy: Policy = None,
        persistence_threshold: Count = 4096,
        weight_compression: Codec | str | None = None,
        optimizer_sharding: str = "auto",
        unshard_after_run: bool | NoneWord | None = None,
        bucket_cap_mb: float | NoneWord | None = 25,
        overlap: bool = True,
        compression: Codec | str | None = None,
        fp32_gradients: bool = False,
        broadcast_buffers: bool | NoneWord | None = True,
        forward_sync_buffers: bool | NoneWord | None = None,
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
        super().__init__(**taken_by(EngineStrategy, locals()), **kwargs)
        if stage in (0, "0"):
            raise ValueError("`stage=0` shards nothing: use `BucketedDDPStrategy`.")
        self.stage: int | str = _values.one_of("stage", stage, (1, 2, 3, "auto"))
        """The stage. With "auto" it becomes the chosen one during the set-up of each run."""
        activation_share = _values.fraction("activation_share", activation_share)
        self._shards_state = True
        self._unshard_after_run = _values.optional_flag("unshard_after_run", unshard_after_run)
        self._wrap_policy = _values.optional(auto_wrap_policy)
        check_policy("auto_wrap_policy", self._wrap_policy)
        self._weight_codec = resolve_weight_codec(weight_compression)
        splits = ("auto", *DECLARED_SPLITS)
        config = self._config = replace(
            self._config,
            offload_optimizer=_offload("offload_optimizer", offload_optimizer),
            offload_parameters=_offload("offload_parameters", offload_parameters),
            offload_dir=_values.optional(offload_dir) or "",
            persistence_threshold=max(1, _values.count("persistence_threshold", persistence_threshold)),
            optimizer_sharding=_values.one_of("optimizer_sharding", optimizer_sharding, splits),
        )
        self._auto: AutoSettings | None = None
        if isinstance(self.stage, int):
            self._use(replace(config, stage=self.stage, codec=codec_for_stage(config.codec, self.stage)))
        else:
            offloads = {"offload_optimizer": offload_optimizer, "offload_parameters": offload_parameters}
            fixed = frozenset(name for name, value in offloads.items() if _values.optional(value) is not None)
            self._auto = AutoSettings(config, activation_share, fixed)
            if config.offload_parameters:  # Raise now if the only possible stage refuses the codec.
                codec_for_stage(config.codec, 3)
        for name, value in (
            ("offload_parameters", config.offload_parameters),
            ("auto_wrap_policy", self._wrap_policy),
            ("weight_compression", self._weight_codec),
        ):
            if value and self.stage in (1, 2):
                raise ValueError(f"`{name}` needs `stage=3`: below it the parameters are not sharded.")
        has_folder = config.offload_dir and isinstance(offload_dir, str | Path)
        if "nvme" in (config.offload_optimizer, config.offload_parameters) and not has_folder:
            raise ValueError(
                f'Offloading to "nvme" needs `offload_dir`, a folder on a local disk; got {offload_dir!r}.'
            )

    def _use(self, config: EngineConfig) -> None:
        self._config = config
        self._is_zero3 = self._state.shards_weights = config.stage == 3

    @override
    def setup_distributed(self) -> None:
        if self._auto is not None:  # A model of unknown size is treated as one that needs stage 3.
            self.stage = "auto"
            self._use(replace(self._auto.config, stage=3))
        super().setup_distributed()
        assert self._control is not None and self._transport is not None
        control = self._control
        if self._is_zero3:
            if self._unsharder is None or self._unsharder.control is not control:
                self._unsharder = Unsharder(control, self._transport, read_shard, self._config.overlap)
            self._unsharder.patience, self._unsharder.codec = None, self._weight_codec
        if self._auto is not None and "offload_parameters" not in self._auto.fixed:
            assert self._offload is not None
            spilling = SpillingTarget.at(self._memory(), self._config.offload_dir)
            self._offload = replace(self._offload, parameters=spilling)

    def _memory(self) -> RankMemory:
        devices = self.parallel_devices or [self.root_device]
        return RankMemory(self.root_device, max(1, devices.count(self.root_device)), len(devices))

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        own: dict[str, Any] = {"stage": self.stage, "weight_compression": repr(self._weight_codec)}
        if self._auto is not None:
            own["activation_share"] = self._auto.activation_share
            own["the offload arguments given"] = self._auto.fixed
            own["whether `offload_dir` is given"] = bool(self._config.offload_dir)
        return super()._common_settings(trainer) | own

    @override
    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_zero3:
                sharder = self._sharder()
                stack.enter_context(sharder.building(self._module))
                # With several replicas, quantised weights must stay whole until all have rank 0's values.
                if self._engine_control is self._control:
                    assert self._transport is not None and self._offload is not None
                    gatherer, target = (
                        partial(self._quantised_gatherer, self._plane),
                        self._offload.parameters,
                    )
                    stack.enter_context(sharding_as_built(sharder, gatherer, self._transport, target))
            yield

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        with ExitStack() as undo:
            if self._auto is not None:
                self._require_same("models", describe_model(shared_tensors(model, buffers=False)))
                chooser = StageChooser(
                    self._auto,
                    model,
                    self._memory(),
                    self._plane,
                    trains=trainer.state.fn == TrainerFn.FITTING,
                    precision=self.precision_plugin.precision,
                    wrap_policy=self._wrap_policy,
                    recomputes=self._recompute_policy is not None,
                )
                override_on(self, "_chooser", chooser, undo)
            super()._set_up_model(trainer, model)

    @override
    def _start_engine(self, model: nn.Module, optimizers: list[Optimizer]) -> Engine:
        if self._chooser is not None:
            config, explanation = self._chooser.choose(list(map(unwrap, optimizers)))
            if self.is_global_zero:
                print(explanation, flush=True)
            self._use(config)
            self.stage, self._offload = config.stage, OffloadTargets.of(config, self.root_device)
            if self._is_zero3:
                with following_quantised(model, optimizers):  # The choice may have put parameters elsewhere.
                    self._shard_quantised_blocks(model)
            else:
                self._unsharder = None
        return super()._start_engine(model, optimizers)

    @override
    def _share_model(self, model: nn.Module) -> None:
        if self._chooser is not None and self._chooser.may_be_whole():
            make_whole(model, self.root_device)
            unshard_quantised(model)
            return super()._share_model(model)
        if not self._is_zero3:
            return super()._share_model(model)
        sharder = self._sharder()
        if has_meta_tensors(model):
            with sharder.building(model):
                self._uninitialised = materialise(model, self.root_device, sharder.offer)
        super()._share_model(model)
        self._shard_quantised_blocks(model)
        sharder.shard_all(model)

    def _shard_quantised_blocks(self, model: nn.Module) -> None:
        assert self._engine_control is not None and self._transport is not None and self._offload is not None
        if quantised_weights(model):
            blocks, gatherer = (
                find_blocks(model, self._wrap_policy),
                self._quantised_gatherer(self._engine_control),
            )
            shard_quantised(model, blocks, gatherer, self._transport, self._offload.parameters)

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self._is_zero3 and self.is_global_zero and self.world_size > 1:
            warn_of_whole_parameters(self._module, self._state.is_sharded_weight)

    def _sharder(self) -> Sharder:
        assert self._unsharder is not None and self._offload is not None
        return Sharder(self._unsharder, self._offload.parameters, self._config)

    # Each kind of step uses the weights in an order of its own, so prefetching learns each separately.

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_pass("train")
        with self._unsharder.training() if self._unsharder is not None else nullcontext():
            return super().training_step(*args, **kwargs)

    @override
    def _evaluate(self, kind: str, step: Callable[[], Any]) -> Any:
        self._begin_pass(kind)
        output = super()._evaluate(kind, step)
        if self._control is not None:
            # This may be the rank's last batch, so it runs the agreed gathers now, or others would wait.
            self._control.schedule.begin(None)
        return output

    def _begin_pass(self, kind: str) -> None:
        if self._is_zero3 and self._unsharder is not None:
            self._unsharder.begin_pass(kind)
            self._unsharder.reshard_all()

    @override
    def teardown(self) -> None:
        control, unsharder = self._engine_control, self._unsharder
        module, engine = self.lightning_module, self._engine
        if control is None or module is None:
            return super().teardown()
        if self._failed:
            control.schedule.forget()  # or this rank would try to run the rest of its cached schedule
        control.schedule.begin(None)
        if unsharder is not None:
            unsharder.begin_pass(None)
        unshards_optimizers = False
        if not self._failed and self._config.stage > 0:
            if unsharder is not None:
                unsharder.commit_edits()
            control.negotiate(Op.END_OF_RUN)  # ranks that have more batches still need this one's shards
            control.consistency.check(control)
            optimizers = list(map(unwrap, self.optimizers))
            unshards_optimizers = optimizers_should_be_whole(module, optimizers, self.num_processes, control)
        super().teardown()
        control.schedule.forget()
        if unsharder is not None:
            unsharder.patience = min(TIMEOUT_BETWEEN_RUNS, self._timeout or TIMEOUT_BETWEEN_RUNS)
        if unshards_optimizers and engine is not None:
            engine.unshard_optimizers()
        if units_in(module) or any(map(has_sharded_components, module.parameters())):
            self._keep_negotiating()

    @override
    def _finalize_weights(self, during_teardown: ExitStack) -> None:
        module, unsharder = self.lightning_module, self._unsharder
        if module is None or unsharder is None or not self._is_zero3:
            return
        unshards = self._unshard_after_run
        if unshards is None and not self._failed:
            unshards = weights_fit(module, self.num_processes, unsharder.control)
        if unshards and not self._failed:
            make_whole(module)
            with following_quantised(module, self.optimizers):
                unshard_quantised(module)
        else:
            override_on(module, "cpu", lambda: module, during_teardown)  # which would gather all of it


def _offload(name: str, value: bool | str | None) -> str | None:
    value = _values.one_of(name, value, (None, "cpu", "nvme", True, False))
    return "cpu" if value is True else value or None
