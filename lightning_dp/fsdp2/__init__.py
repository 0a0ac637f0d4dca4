"""The runtime of `FSDP2Strategy`, which builds on torch's `fully_shard` and needs no Lightning.

Read `sharding.py` (set-up), then `model.py`, `unit.py` and `reduction.py` (a step), then `shard.py` (what
user code sees). The strategy's constructor imports only `settings.py` and `tensor_parallel.py`, so neither
they nor this file may import `torch.distributed.fsdp`, torchao or the other modules here.
"""
