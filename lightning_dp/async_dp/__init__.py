"""Asynchronous training: gradients from whichever ranks finish first make one sequence of model versions.

Start at `sequencer.py`.
"""
