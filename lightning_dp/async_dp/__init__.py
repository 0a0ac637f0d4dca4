"""Asynchronous updates: gradients from whichever ranks bring them make one sequence of versions."""
