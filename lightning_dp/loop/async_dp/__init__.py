"""Connects Lightning's loops to the workers of `lightning_dp.async_dp`."""
