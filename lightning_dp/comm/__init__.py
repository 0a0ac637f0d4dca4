"""Collectives, transports and the control plane, on `torch.distributed` alone."""
