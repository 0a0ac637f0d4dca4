"""What the strategies do to the user's model, apart from training it.

In the order of a run: `meta_init.py` gives a meta model its values, `policies.py` chooses the blocks to shard
or recompute, `auto_stage.py` chooses a ZeRO stage that fits in what `free_memory.py` measures, and
`after_run.py` decides whether the model is unsharded at the end.
"""
