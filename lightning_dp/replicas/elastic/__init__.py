"""DiLoCo among replicas that may die, lag and join. `keeper.py` tells how the parts fit together."""
