"""DiLoCo among replicas that may die, lag and join. Start with Note [Merges] in `membership.py`."""
