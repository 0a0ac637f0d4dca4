"""What we add to Lightning's loops: uneven data, logging, stopping, checkpoints, resuming and supervision.

Start at `hooks.py`, the only module that wraps Lightning's methods. The other modules are its participants,
and `lockstep.py` sets most of them up.
"""
