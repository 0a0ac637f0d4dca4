"""Check `lightning-dp plan` against real runs of the reference workload."""
