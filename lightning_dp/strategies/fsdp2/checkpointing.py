"""What the shared checkpoint layer needs to know about a model of DTensors."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.checkpoint import names
from lightning_dp.comm.control import Intent
from lightning_dp.comm.trees import leaves, map_leaves
from lightning_dp.engine.registry import parameters_of
from lightning_dp.strategies._lightning import Path, Trainer, TrainerFn
from lightning_dp.strategies.checkpointing import CheckpointingStrategy
from lightning_dp.strategies.fsdp2 import shards
from lightning_dp.strategies.fsdp2.shard import Former, Shard, View
from lightning_dp.strategies.fsdp2.sharded_model import ShardedModel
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
    def _local_weights(self) -> dict[str, Any]:
        return {name: shards.plain(value) for name, value in super()._local_weights().items()}

    @override
    def _local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return map_leaves(lambda _, value: shards.plain(value), optimizer.state_dict())

    @override
    def _load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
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
        """Hooks and hyperparameters may have put shards or layers in it, which rank 0 alone will write."""
        if (sharded := ShardedModel.of(self._module)) is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        for key, value in checkpoint.items() if self.is_global_zero or self._saves_folders else ():
            if any(_refers_to_shards(leaf) for _, leaf in leaves(value)):
                checkpoint[key] = map_leaves(lambda _, x: deepcopy(x) if _refers_to_shards(x) else x, value)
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


def _refers_to_shards(value: Any) -> bool:
    tensors = value.parameters() if isinstance(value, nn.Module) else [value]
    return any(isinstance(tensor, Shard | View | Former) for tensor in tensors)
