"""Saving and resuming, for every strategy.

A strategy has a `Checkpointer`, and describes what each rank holds through a `TrainingState`. The
`CheckpointStore` writes the result to a file, a folder or a `CheckpointIO`, now or in the background.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    CheckpointIO,
    DDPStrategy,
    LightningModule,
    ModelCheckpoint,
    Path,
    TorchCheckpointIO,
    Trainer,
    TrainerFn,
    WeightAveraging,
    optimizers_to_device,
)
from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint import names, quantised, rank_states
from lightning_dp.checkpoint.boxes import is_sharded
from lightning_dp.checkpoint.collective import Alone, Background, on_rank_zero, together
from lightning_dp.checkpoint.folder_writer import FolderWriter
from lightning_dp.checkpoint.format import FORMAT_VERSION, PRIVATE_KEY, CheckpointError, require_readable
from lightning_dp.checkpoint.gathering import copy_sharded_references, gather
from lightning_dp.checkpoint.huggingface import record as huggingface
from lightning_dp.checkpoint.opening import open_on_all_ranks, require_same_checkpoint
from lightning_dp.checkpoint.storage import Location, warn_if_too_large, write_file
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.messages import leaves
from lightning_dp.engine.interop import quantised_state
from lightning_dp.engine.interop.optimizer_rules import has_own_format
from lightning_dp.engine.quantised.module import has_sharded_components, loading_quantised
from lightning_dp.engine.quantised.weights import quantised_weights
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.loop import hooks
from lightning_dp.loop.checkpoint_paths import keep_last_link_valid
from lightning_dp.loop.drift import compare_weights
from lightning_dp.loop.position import DataPosition
from lightning_dp.loop.precision import unwrap
from lightning_dp.loop.resume import Replay, capture_rank, resume_ranks
from lightning_dp.loop.stopping import PREEMPTION
from lightning_dp.model.meta_init import has_meta_tensors, require_filled

_OWN_KEYS = (
    "format_version",
    "omitted",
    huggingface.KEY,
    rank_states.KEY,
    rank_states.LISTED_KEY,
    names.OPTIMIZED_NAMES,
    names.OPTIMIZER_CLASSES,
)


class TrainingState:
    """Tells the `Checkpointer` what this rank holds. This class is for state that every rank has whole.

    The `local_*` methods run on all ranks and do not communicate. In their results, a tensor may be whole,
    a `DTensor` or a `LocalShard`. The `load_*` methods get whole tensors, which are read from disk on use.
    """

    shards_weights = False
    """If so, a checkpoint's weights are loaded after `setup`, when each rank needs only its shard."""
    ranks_share_one_model = True
    """If so, differing weights bring a warning, and `full_parameters` and users' collectives negotiate."""

    def __init__(self, strategy: DDPStrategy) -> None:
        self._strategy = strategy

    @property
    def module(self) -> LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module

    def reads_in_step(self) -> bool:
        """Whether every step takes the next batch of every rank, so that one count gives their positions."""
        return True

    def skips_batches(self) -> bool:
        """Whether the strategy itself skips the batches that a resumed epoch has had."""
        return False

    def before_saving(self) -> None:
        """Bring the state up to date. It is called on all ranks, after a negotiation."""

    def saving(self) -> AbstractContextManager[None]:
        """Return a context for the time in which the checkpoint is written."""
        return nullcontext()

    def is_sharded(self, optimizer: Optimizer) -> bool:
        return False

    def is_sharded_weight(self, tensor: Tensor) -> bool:
        return unit_of(tensor) is not None

    def is_opaque(self, optimizer: Optimizer) -> bool:
        """Whether its state dict is saved from rank 0 and loaded as it is, as under Lightning's DDP."""
        return has_own_format(unwrap(optimizer)) and not self.is_sharded(unwrap(optimizer))

    def local_weights(self) -> dict[str, Any]:
        """Return the module's state dict, with the same keys on every rank."""
        return self.module.state_dict()

    def local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's state dict. It may lack the parameters that other ranks hold."""
        return quantised_state.unpack(optimizer.state_dict())

    def local_extras(self) -> dict[str, Any]:
        """Return whatever else an exact resume needs. The ranks' dicts are merged into one.

        Of unsharded values under one key, the lowest rank's is saved. For per-rank values see `capture_rank`.
        """
        return {}

    def load_weights(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        self.module.load_state_dict(state_dict, strict=strict)

    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        optimizer.load_state_dict(quantised_state.cloned(state_dict))
        optimizers_to_device([optimizer], self._strategy.root_device)

    def load_extras(self, extras: dict[str, Any]) -> None:
        """It is called before the optimizers' state is loaded. Another strategy may have written `extras`."""


class Checkpointer:
    """Implements the checkpoint methods of Lightning's `Strategy`, which forwards them under their names."""

    def __init__(
        self,
        strategy: DDPStrategy,
        state: TrainingState,
        negotiate: Callable[[Op], ControlPlane],
        state_dict_type: str,
        save_trainable_only: bool,
        async_save: bool,
    ) -> None:
        """`negotiate` waits for the ranks that take part in a checkpoint, and returns their control plane."""
        self._strategy, self._state, self._negotiate = strategy, state, negotiate
        kind = _values.one_of("state_dict_type", state_dict_type, ("full", "sharded"))
        self._saves_folders = kind == "sharded"
        self._save_trainable_only = _values.flag("save_trainable_only", save_trainable_only)
        self._async_save = _values.flag("async_save", async_save)
        self.settings = {
            "state_dict_type": kind,
            "save_trainable_only": save_trainable_only,
            "async_save": async_save,
        }
        self.store = CheckpointStore()
        self.saved_ranks: list[Any] = []
        """For each rank of the run that is being resumed, its generators and its position in the data."""
        self._before_setup = False
        self._opened = ""
        self._deferred: tuple[Mapping[str, Any], bool] | None = None
        self._replay: Replay | None = None
        self._position: DataPosition | None = None
        self._trained: set[str] = set()
        self._omitted: dict[str, float | None] = {}

    def begin_run(self) -> None:
        if self._saves_folders and is_custom(io := self._strategy.checkpoint_io):
            raise ValueError(
                f'`state_dict_type="sharded"` cannot write through {type(io).__name__}. Use '
                '"full", or drop the plugin: fsspec paths and `async_save=True` work without one.'
            )
        self._before_setup, self._deferred, self.saved_ranks = True, None, []
        trainer, undo = self._state.module.trainer, self._strategy._undo  # type: ignore[attr-defined]
        if trainer.state.fn == TrainerFn.FITTING:
            self._position = DataPosition(trainer, self._state.reads_in_step, self._state.skips_batches, undo)

    def finish_setup(self, trainer: Trainer, uninitialised: list[str], undo: ExitStack) -> None:
        """Load the weights that had to wait for sharding. They must cover the `uninitialised` tensors."""
        strategy, module = self._strategy, self._state.module
        self._before_setup = False
        deferred, self._deferred = self._deferred, None
        require_filled(module, uninitialised, deferred[0]["state_dict"] if deferred else ())
        if deferred:
            strategy.load_model_state_dict(*deferred)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if self.saved_ranks:
            resume_ranks(trainer, self.saved_ranks, undo)
        own = self.saved_ranks[strategy.global_rank] if len(self.saved_ranks) == strategy.world_size else {}
        override_on(self, "_replay", Replay(trainer, own.get("replay"), undo), undo)
        self._record_trained()
        keep_last_link_valid(trainer, self.store.after_saves, undo)
        if self._async_save:
            self._negotiate(Op.SET_UP)
            self.store.open_background(strategy._timeout)
            self.store.keep_callbacks_in_order(trainer, undo)
        if strategy.is_global_zero and not self._saves_folders:
            warn_if_too_large(module, self._save_trainable_only)

    def end_run(self, has_failed: bool) -> None:
        try:
            if self.store.has_background and not has_failed:
                self.store.wait()
                self._strategy.barrier()
        finally:
            self.store.close()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        control = self._negotiate(Op.SAVE_CHECKPOINT)
        if not isinstance(control, Alone):
            self._state.before_saving()
            if self._state.ranks_share_one_model:
                compare_weights(self._state.module, control)
        self.store.wait()  # so that only one copy of the state is in memory
        weights = names.rename(self._state.local_weights(), names.plain_name)
        module = self._state.module
        first_names = names.first_names(module)
        tied = {n: weights[first] for n, first in first_names.items() if n in weights and first in weights}
        weights.update(tied)
        if self._save_trainable_only:
            self._record_trained(control)
            untrained = [n for n, first in first_names.items() if n in weights and first not in self._trained]
            weights, scales = quantised.without_scales(weights, module), quantised.first_scales(module)
            frozen = {name: weights.pop(name) for name in untrained}
            self._omitted = names.sample_frozen({n: scales.get(n, w) for n, w in frozen.items()}, control)
        weights = quantised.split_components(weights)
        return weights if self._saves_folders else self.store.gather(weights, control)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._state.is_opaque(optimizer):
            return self._opaque_state(unwrap(optimizer))
        if self._saves_folders:
            return self._state.local_optimizer_state(unwrap(optimizer))
        control = self._negotiate(Op.SAVE_CHECKPOINT)
        packed = self.store.gather(self._state.local_optimizer_state(unwrap(optimizer)), control)
        if "state" in packed and all(isinstance(key, int) for key in packed["state"]):
            packed["state"] = dict(sorted(packed["state"].items()))
        return packed

    def _opaque_state(self, optimizer: Any) -> dict[str, Any]:
        control = self._negotiate(Op.SAVE_CHECKPOINT)
        if hasattr(optimizer, "consolidate_state_dict"):  # torch's `ZeroRedundancyOptimizer`
            optimizer.consolidate_state_dict()
        packed = on_rank_zero(control, "taking an optimizer's state", optimizer.state_dict)
        if not self._saves_folders:
            return packed or {}
        return {"state": {}, "param_groups": [], **({names.OPAQUE: packed} if control.rank == 0 else {})}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None and not is_custom(self._strategy.checkpoint_io):
            raise TypeError("`storage_options` needs a custom `CheckpointIO`, which says what they mean.")
        if self._state.shards_weights and (self._strategy.is_global_zero or self._saves_folders):
            is_sharded = self._state.is_sharded_weight
            copy_sharded_references(checkpoint, lambda t: is_sharded(t) or has_sharded_components(t))
        with self._state.saving():
            self._save(checkpoint, filepath, storage_options)

    def _save(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any) -> None:
        control, module = self._negotiate(Op.SAVE_CHECKPOINT), self._state.module
        trainer = module._trainer  # None in a process that has only started the ranks
        self.store.wait()
        private: dict[str, Any] = {"format_version": FORMAT_VERSION, "omitted": self._omitted}
        private |= huggingface.describe_models(module, self._trained)
        extras, preempted = {}, bool(control.agreed_notices & PREEMPTION)
        if "optimizer_states" in checkpoint:
            extras = names.rename_extras(self._state.local_extras(), self._plain_names())
            optimizers = list(map(unwrap, self._strategy.optimizers))
            private[names.OPTIMIZED_NAMES] = [names.optimized_names(module, each) for each in optimizers]
            private[names.OPTIMIZER_CLASSES] = [names.class_names(each) for each in optimizers]
            if trainer is not None and control.world_size == self._strategy.world_size:
                own = capture_rank(trainer, checkpoint)
                own = own if self._position is None else self._position.capture(trainer, own, control)
                if preempted and self._replay is not None and not own.get("position"):
                    own["replay"] = self._replay.state_dict()
                extras[rank_states.KEY] = rank_states.as_row(own, control)
        checkpoint[PRIVATE_KEY] = private
        # After an error or a signal the process may end at any moment.
        url, now = control.share((str(filepath), preempted or (trainer is not None and trainer.interrupted)))
        if self._saves_folders:
            self.store.save_folder(checkpoint, extras, url, control, now)
        else:
            private.update(self.store.gather(extras, control))
            self.store.save_file(checkpoint, url, self._strategy.checkpoint_io, storage_options, control, now)

    def remove_checkpoint(self, filepath: Path) -> None:
        if self._strategy.is_global_zero:
            self.store.after_saves(partial(self._strategy.checkpoint_io.remove_checkpoint, filepath))

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._opened = str(checkpoint_path)
        self.store.wait()
        control = self._negotiate(Op.LOAD_CHECKPOINT)
        return self.store.load(self._opened, self._strategy.checkpoint_io, weights_only, control)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, private = self._state.module, checkpoint.get(PRIVATE_KEY, {})
        if self._before_setup:
            self.saved_ranks = rank_states.read(private, self._strategy.global_rank)
            if self._position is not None and module.trainer.state.fn == TrainerFn.FITTING:
                self._position.load(self.saved_ranks, self._strategy.global_rank, self._strategy.world_size)
            is_unquantised = any(weight.is_pending for weight in quantised_weights(module))
            if self._state.shards_weights or has_meta_tensors(module) or is_unquantised:
                # `WeightAveraging` is about to load the weights in training over the averaged ones.
                averaging = any(isinstance(c, WeightAveraging) for c in module.trainer.callbacks)  # type: ignore[attr-defined]
                is_averaged = averaging and "current_model_state" in checkpoint
                key = "current_model_state" if is_averaged else "state_dict"
                self._deferred = ({**checkpoint, "state_dict": checkpoint[key]}, strict)
                return
        omitted, saved = private.get("omitted", {}), checkpoint["state_dict"]
        live = module.state_dict() if self._before_setup else self._state.local_weights()
        with self._explain_mismatch():
            scales = quantised.match_scales(saved, module)
            saved, live = (quantised.without_scales(each, module) for each in (saved, live))
            weights = names.match_weights(saved, live, module, strict, omitted)
            if omitted and strict:
                control = self._negotiate(Op.SET_UP)
                live = names.rename(live, names.plain_name) | quantised.first_scales(module)
                together(control, "loading", lambda: names.require_same_frozen(omitted, live, control.rank))
        if omitted:  # what the checkpoint has was trained, even if it is frozen now
            self._trained.update(map(names.plain_name, saved))
        with loading_quantised(module):
            for scale, values in scales:
                scale.copy_(values)
            self._state.load_weights(weights, strict and not omitted)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers, states = list(map(unwrap, self._strategy.optimizers)), checkpoint["optimizer_states"]
        private = checkpoint.get(PRIVATE_KEY, {})
        saved_names = dict(enumerate(private.get(names.OPTIMIZED_NAMES, [])))
        with self._explain_mismatch():
            if states and len(states) != len(optimizers):  # a hook empties the list to start afresh
                raise CheckpointError(f"it has {len(states)} optimizers, and this run has {len(optimizers)}.")
            classes = private.get(names.OPTIMIZER_CLASSES, []) if states else []
            for saved_class, optimizer in zip(classes, optimizers, strict=False):
                names.require_same_class(saved_class, optimizer)
            states = [
                state
                if self._state.is_opaque(optimizers[number])
                else names.match_optimizer(
                    state, saved_names.get(number), optimizers[number], self._state.module
                )
                for number, state in enumerate(states)
            ]
        extras = {key: value for key, value in private.items() if key not in _OWN_KEYS}
        self._state.load_extras(names.rename_extras(extras, {v: k for k, v in self._plain_names().items()}))
        for optimizer, state in zip(optimizers, states, strict=False):
            self._state.load_optimizer_state(optimizer, state)

    def _plain_names(self) -> dict[str, str]:
        return {name: names.plain_name(name) for name, _ in self._state.module.named_parameters()}

    def _record_trained(self, control: ControlPlane | None = None) -> None:
        """Remember which parameters were ever trained. One that is frozen now may have been earlier."""
        named = {names.plain_name(name): param for name, param in self._state.module.named_parameters()}
        self._trained.update(name for name, param in named.items() if param.requires_grad)
        if control is None:
            return
        for optimizer in map(unwrap, self._strategy.optimizers):
            optimized = names.optimized_names(self._state.module, optimizer)
            if self._state.is_opaque(optimizer):
                self._trained.update(optimized)
                continue
            packed = self._state.local_optimizer_state(optimizer)
            stepped = control.maximum([key in packed["state"] for key in names.keys_of(packed)])
            self._trained.update(name for name, flag in zip(optimized, stepped, strict=True) if flag)

    @contextmanager
    def _explain_mismatch(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"The checkpoint '{self._opened}' does not fit: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replay": None, "_position": None}


def is_custom(io: CheckpointIO) -> bool:
    return type(io) is not TorchCheckpointIO


class CheckpointStore:
    """Writes and reads checkpoints as files or folders, and owns the thread of `async_save`.

    All ranks must call the methods that take a `control`, after a negotiation.
    """

    def __init__(self) -> None:
        self._background: Background | None = None
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Gathered tensors, which a background save need not copy again."""

    def open_background(self, timeout: timedelta | None) -> None:
        self._background = self._background or Background(timeout)

    @property
    def has_background(self) -> bool:
        return self._background is not None

    def wait(self) -> None:
        """Wait for this rank's jobs. Only rank 0 links and removes, so seeing that also takes a barrier."""
        if self._background is not None:
            self._background.wait()

    def close(self) -> None:
        background, self._background = self._background, None
        if background is not None:
            background.close()

    def gather(self, tree: Any, control: ControlPlane) -> Any:
        whole = quantised.join_components(quantised_state.pack(gather(tree, control)))
        if control.rank == 0:
            self._copies.update({id(leaf): leaf for _, leaf in leaves(whole) if isinstance(leaf, Tensor)})
        return whole

    def save_file(
        self,
        checkpoint: dict[str, Any],
        url: str,
        io: CheckpointIO,
        options: Any,
        control: ControlPlane,
        now: bool,
    ) -> None:
        doing = f"saving '{url}'"

        def write(state: Any, control: ControlPlane) -> None:
            if is_custom(io):
                on_rank_zero(control, doing, lambda: io.save_checkpoint(state, url, storage_options=options))
            else:
                on_rank_zero(control, doing, lambda: write_file(state, url))

        if now or self._background is None:
            write(checkpoint, control)
        else:
            snapshot = on_rank_zero(control, doing, lambda: copy.deepcopy(checkpoint, dict(self._copies)))
            self._background.submit(partial(write, snapshot, self._background.control))

    def save_folder(
        self, checkpoint: dict[str, Any], extras: dict[str, Any], url: str, control: ControlPlane, now: bool
    ) -> None:
        small = names.name_optimizers(checkpoint)
        # A hook may have moved shards to a key of its own, as `WeightAveraging` does.
        keys = [
            key
            for key, value in small.items()
            if key == "state_dict" or key not in checkpoint or any(is_sharded(x) for _, x in leaves(value))
        ]
        large = {**{key: small.pop(key) for key in keys}, PRIVATE_KEY: extras}
        background = None if now else self._background
        writer = FolderWriter(large, small, url, control, snapshot=background is not None)
        if background is None:
            writer.write(control)
        else:
            background.submit(partial(writer.write, background.control))

    def load(self, url: str, io: CheckpointIO, weights_only: bool | None, control: ControlPlane) -> Any:
        doing = f"opening '{url}'"
        needs_the_plugin = together(control, doing, lambda: _needs_the_plugin(url, io))
        if control.first_rank(needs_the_plugin) is None:  # all ranks must take one path
            return open_on_all_ranks(url, weights_only, control)

        def read() -> Any:
            checkpoint = io.load_checkpoint(url, weights_only=weights_only)
            require_readable(checkpoint, url)
            return checkpoint

        checkpoint = together(control, doing, read)
        require_same_checkpoint(checkpoint, url, control)
        return checkpoint

    def after_saves(self, job: Callable[[], object]) -> None:
        if self._background is None:
            job()
        else:
            self._background.submit(job)

    def keep_callbacks_in_order(self, trainer: Trainer, undo: ExitStack) -> None:
        """Make `ModelCheckpoint` wait for background saves, since it assumes that its files exist."""

        def file_exists(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
            self.wait()
            return original(*args, **kwargs)

        def save_last(callback: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with ExitStack() as local:  # choosing the link's name need not wait for its target
                hooks.replace(
                    callback, "file_exists", "async_save", hooks.unwrapped(callback, "file_exists"), local
                )
                original(*args, **kwargs)

        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                hooks.wrap(callback, "file_exists", "async_save", file_exists, undo)
                hooks.wrap(
                    callback, "_save_last_checkpoint", "async_save", partial(save_last, callback), undo
                )

    def __reduce__(self) -> Any:
        """Pickle as a new store, without the background thread."""
        return CheckpointStore, ()


def _needs_the_plugin(url: str, io: CheckpointIO) -> bool:
    try:
        return url.startswith(("http://", "https://")) or (is_custom(io) and not Location.of(url).is_folder)
    except (ValueError, ImportError):  # a scheme that only the custom `CheckpointIO` knows
        return True
