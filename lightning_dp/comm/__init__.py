"""Collectives, transports and the control plane. They need `torch.distributed`, but not Lightning.

Start at `control.py` and `transport.py`.
"""
