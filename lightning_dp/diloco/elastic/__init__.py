"""DiLoCo among replicas that may die, lag and join. `coordinator.py` tells how the parts fit together."""
