"""Connects Lightning's loops to the rounds of `lightning_dp.diloco`."""
