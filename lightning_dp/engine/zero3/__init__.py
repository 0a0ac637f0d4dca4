"""ZeRO-3: each rank keeps a shard of the weights, and unshards them only while they are in use.

Read `weights.py` (one bucket), `units.py` (unsharding and prefetching, with `trace.py`), `saved_tensors.py`
(backward), `edits.py` (users' writes), `module.py` (forward hooks and operations on a whole model), and
then `init.py` (sharding a model while it is being built).
"""
