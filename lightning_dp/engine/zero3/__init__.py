"""ZeRO-3: each rank keeps a shard of the weights, and unshards them only while they are in use.

Read `weights.py` (one bucket), `units.py` (unsharding, prefetching and users' edits), `module.py` (forward
hooks and operations on a whole model), and then `init.py` (sharding a model while it is being built).
"""
