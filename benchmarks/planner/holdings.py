"""What the planner says, and what a rank really holds."""

import io
import json
from collections.abc import Iterable
from contextlib import redirect_stdout
from itertools import filterfalse
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from lightning_dp.cli import main
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.quantised.component import ShardedComponent, block_of
from lightning_dp.engine.quantised.weights import inner_tensors
from lightning_dp.engine.zero3.units import unit_of


def plan(*arguments: object) -> dict[str, Any]:
    with redirect_stdout(io.StringIO()) as output:
        main(["plan", *map(str, arguments), "--json"])
    return json.loads(output.getvalue())


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = ((t._local_tensor if isinstance(t, DTensor) else t).untyped_storage() for t in tensors)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def model_state_bytes(trainer: Trainer) -> int:
    """The memory behind weights, gradients, masters and optimizer state. Call it after a step."""
    module, engine = trainer.lightning_module, getattr(trainer.strategy, "_engine", None)
    tensors = [*module.buffers(), *tree_leaves([list(o.state.values()) for o in trainer.optimizers])]
    for param in filterfalse(is_absent, module.parameters()):
        if (unit := unit_of(param)) is not None:
            tensors += [weights.shard for weights in unit.buckets]
        elif parts := inner_tensors(param).values():
            tensors += [block_of(p)._shard if isinstance(p, ShardedComponent) else p for p in parts]
        else:
            tensors += [param.detach(), None if engine else param.grad]
    for bucket in engine.store.buckets if engine else ():
        tensors += [bucket.gradients.shard, bucket.weights and bucket.weights.master]
    return storage_bytes(tensor for tensor in tensors if isinstance(tensor, Tensor))
