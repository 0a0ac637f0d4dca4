"""One engine for DDP and ZeRO, where the stage only says what is sharded.

    stage  optimizer state  gradients   weights     communication in a step
    0      replicated       replicated  replicated  all-reduce
    1      sharded          full size   replicated  reduce-scatter, and all-gather after the step
    2      sharded          sharded     replicated  the same, but reduce-scatter in every micro-batch
    3      sharded          sharded     sharded     reduce-scatter, and all-gather in forward and backward

With Adam and 16-bit weights, a parameter takes 2 bytes for its weight, 2 for its gradient, and 12 for its
optimizer state (an fp32 master and two moments). Sharding any of these divides it by the number of ranks.

Read in this order: `engine.py` (one step), `layout.py` (which rank owns what), `bucket.py` (the memory of
each stage), `reducer.py` (backward), `optimizer.py` (stepping a shard), `all_gather.py` (sharing the result).
The other files serve those six. `zero3/` adds stage 3, and `interop/` keeps ordinary PyTorch code working.
"""
