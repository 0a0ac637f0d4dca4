"""Frozen quantised weights of torchao and bitsandbytes, which the engine and `fully_shard` never see.

A quantised weight is treated as its *components*: the ordinary tensors with its packed values and scales.
Read `weights.py` (finding them), then `module.py` (what strategies do with them). For ZeRO-3 and FSDP2,
`blocks.py` shards and gathers their bytes, and `component.py` has the tensor that stands in for each.
"""
