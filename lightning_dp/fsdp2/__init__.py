"""The runtime of `FSDP2Strategy`, which builds on torch's `fully_shard` and needs no Lightning.

Read `sharding.py` (set-up), then `model.py`, `unit.py` and `reduction.py` (a step), then `shard.py` (what
user code sees). `all_gather.py` and `reduce_scatter.py` move the data.

The strategy's constructor imports only `settings.py` and `tensor_parallel.py`, so neither they nor this file
may import `torch.distributed.fsdp`, torchao or the other modules here. The strategy reaches those as
attributes of this package, which imports each on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_dp.fsdp2 import model, optimizer, settings, shard, sharding, state  # noqa: F401
else:

    def __getattr__(name: str) -> object:
        if name not in ("model", "optimizer", "shard", "sharding", "state"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
