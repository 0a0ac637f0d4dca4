"""Saving and resuming for all synchronous strategies, which only say what each rank holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp.checkpoint import frozen, memory, names, rank_states
from lightning_dp.checkpoint.format import FORMAT_VERSION, PRIVATE_KEY, CheckpointError
from lightning_dp.checkpoint.matching import match_optimizer, match_weights, require_same_class
from lightning_dp.checkpoint.strays import copy_strays
from lightning_dp.checkpoint.teamwork import Alone, on_rank_zero, together
from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.comm.trees import map_leaves
from lightning_dp.engine.optimizer_rules import has_own_format
from lightning_dp.engine.paged_module import commit_edits
from lightning_dp.engine.unit import unit_of
from lightning_dp.strategies import meta
from lightning_dp.strategies._lightning import (
    LightningModule,
    Path,
    Trainer,
    TrainerFn,
    WeightAveraging,
    optimizers_to_device,
)
from lightning_dp.strategies.base import BaseStrategy
from lightning_dp.strategies.checkpoint_store import CheckpointStore, is_custom
from lightning_dp.strategies.last_link import keep_last_link_whole
from lightning_dp.strategies.lockstep.drift import compare_weights
from lightning_dp.strategies.precision import unwrap
from lightning_dp.strategies.replay import Replay
from lightning_dp.strategies.resuming import capture_rank, resume_ranks
from lightning_dp.strategies.signals import PREEMPTION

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
        meta.require_filled(self._module, self._uninitialised, put_off[0]["state_dict"] if put_off else ())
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
            self._meeting(Intent.SET_UP)
            self._store.open_background(self._timeout)
            self._store.keep_callbacks_in_order(trainer, self._undo)
        if self.is_global_zero and not self._saves_folders:
            memory.warn_if_too_large(self._module, self._save_trainable_only)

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
        control = self._meeting(Intent.SAVE_CHECKPOINT)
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
            self._omitted = frozen.sample({name: weights.pop(name) for name in untrained}, control)
        return weights if self._saves_folders else self._store.gather(weights, control)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._is_opaque(optimizer):
            return self._opaque_state(unwrap(optimizer))
        if self._saves_folders:
            return self._local_optimizer_state(unwrap(optimizer))
        control = self._meeting(Intent.SAVE_CHECKPOINT)
        packed = self._store.gather(self._local_optimizer_state(unwrap(optimizer)), control)
        if "state" in packed and all(isinstance(key, int) for key in packed["state"]):
            packed["state"] = dict(sorted(packed["state"].items()))
        return packed

    def _is_opaque(self, optimizer: Optimizer) -> bool:
        """Whether its state dict is saved from rank 0 and loaded as it is, as under stock DDP."""
        return has_own_format(unwrap(optimizer)) and not self._is_sharded(unwrap(optimizer))

    def _opaque_state(self, optimizer: Any) -> dict[str, Any]:
        control = self._meeting(Intent.SAVE_CHECKPOINT)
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
        control, module = self._meeting(Intent.SAVE_CHECKPOINT), self._module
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
        control = self._meeting(Intent.LOAD_CHECKPOINT)
        return self._store.load(self._opened, self.checkpoint_io, weights_only, control)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, private = self._module, checkpoint.get(PRIVATE_KEY, {})
        if self._before_setup:
            self._saved_ranks = rank_states.read(private, self.global_rank)
            if self._shards_weights or meta.has_meta_tensors(module):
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
                control = self._meeting(Intent.SET_UP)
                together(control, "loading", lambda: frozen.require_same(omitted, live, control.rank))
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

    def _meeting(self, intent: Intent) -> ControlPlane:
        if self._control is None or not dist.is_initialized():
            return Alone()
        if self.lightning_module is not None:
            commit_edits(self.lightning_module)
        self._meet(intent)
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
