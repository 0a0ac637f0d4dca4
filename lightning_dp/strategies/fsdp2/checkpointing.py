"""What the shared checkpoint layer needs to know about a model of DTensors."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.checkpoint import names
from lightning_dp.comm.control import Intent
from lightning_dp.comm.trees import map_leaves
from lightning_dp.engine.registry import parameters_of
from lightning_dp.strategies._lightning import Path, Trainer, TrainerFn
from lightning_dp.strategies.checkpointing import CheckpointingStrategy
from lightning_dp.strategies.fsdp2 import shards
from lightning_dp.strategies.fsdp2.shard import Former, Shard, View
from lightning_dp.strategies.fsdp2.sharded_model import ShardedModel
from lightning_dp.strategies.fsdp2.stepping import unsharded
from lightning_dp.strategies.patches import override_on


class DTensorCheckpointing(CheckpointingStrategy):
    _shards_weights = True

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        collect = getattr(self.launcher, "_collect_rank_zero_results", None)
        if collect is not None and trainer.state.fn == TrainerFn.FITTING:
            # For the rest of this spawned process's life, which ends with that call.
            vars(self.launcher)["_collect_rank_zero_results"] = partial(
                self._send_whole_weights_home, collect
            )

    @override
    def _before_saving(self) -> None:
        assert self._control is not None
        self._control.consistency.check(self._control)

    @override
    def _is_sharded(self, optimizer: Optimizer) -> bool:
        return optimizer not in unsharded

    @override
    def _is_sharded_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Shard | View | Former)

    @override
    def _local_weights(self) -> dict[str, Any]:
        return {name: shards.plain(value) for name, value in super()._local_weights().items()}

    @override
    def _load_weights(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        with ExitStack() as undo:
            if (sharded := ShardedModel.of(self._module)) is not None:
                override_on(sharded.team, "is_loading", True, undo)  # so each rank reads only its part
            super()._load_weights(state_dict, strict)

    @override
    def _local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return map_leaves(lambda _, value: shards.plain(value), optimizer.state_dict())

    @override
    def _load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if optimizer in unsharded:
            optimizer.load_state_dict(
                map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, state_dict)
            )
            return
        params = dict(zip(names.keys_of(state_dict), parameters_of(optimizer), strict=True))

        def place(key: Any) -> Any:
            return map_leaves(
                lambda _, value: shards.optimizer_state_for(params.get(key), value), state_dict["state"][key]
            )

        optimizer.load_state_dict({**state_dict, "state": {key: place(key) for key in state_dict["state"]}})

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        if (sharded := ShardedModel.of(self._module)) is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        self._copy_strays(checkpoint)  # first, since from here on no rank may read a shard
        with ExitStack() as undo:
            override_on(sharded.team, "is_saving", True, undo)
            super().save_checkpoint(checkpoint, filepath, storage_options)

    @property
    def _sharded(self) -> ShardedModel:
        sharded = ShardedModel.of(self._module)
        assert sharded is not None
        return sharded

    def _send_whole_weights_home(self, collect: Callable[..., Any], *args: Any) -> Any:
        """The spawn launcher hands `state_dict()` to the main process, whose model is not sharded."""
        weights = self._store.gather(self._local_weights(), self._meeting(Intent.SAVE_CHECKPOINT))
        with ExitStack() as undo:
            override_on(self._module, "state_dict", lambda: weights, undo)
            return collect(*args)
