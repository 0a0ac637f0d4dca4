"""Run the `lightning-dp` command as `python -m lightning_dp.cli`."""

from lightning_dp.cli import main

main()
