"""What keeps ordinary PyTorch code correct when weights, gradients or optimizer state are sharded.

Read `guard.py` first. The other modules stand alone, and a plain training step needs little of them:
- weights: `param_data.py`, `writes.py`, `lazy.py`, `module_copies.py`
- gradients: `gradient_access.py`, `sparse.py`, `failed_backward.py`
- optimizers: `optimizer_rules.py`, `state_shards.py`
"""
