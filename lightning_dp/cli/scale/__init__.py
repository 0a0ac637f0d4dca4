"""Run a LightningCLI script or config over device counts and strategies, and report how it scales."""

from lightning_dp.cli.scale.options import add_arguments
from lightning_dp.cli.scale.sweep import run

__all__ = ["add_arguments", "run"]
