"""Train a small GPT on two ranks, on any text.

python examples/train_gpt.py fit --config examples/configs/zero2.yaml [--data.path FILE]
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from gpt import GPT
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from report import Report
from text_data import TextData

import lightning_dp  # noqa: F401 (registers strategy names such as ldp_zero1)

RANKS = 2


def trainer_defaults() -> dict[str, Any]:
    """The settings that every strategy's YAML file shares."""
    return {
        # Not "auto": a Mac's MPS cannot train in parallel, and each rank needs a GPU of its own.
        "accelerator": "cuda" if torch.cuda.device_count() >= RANKS else "cpu",
        "devices": RANKS,
        "max_steps": 1250,
        "gradient_clip_val": 1.0,
        "default_root_dir": "runs",
    }


class TrainGPT(LightningCLI):
    """LightningCLI, with one-line errors for bad input."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] for name in ("fit", "validate")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Report, "sample")
        parser.link_arguments("model.context", "data.context")

    def instantiate_classes(self) -> None:
        checkpoint = self.config[self.subcommand].ckpt_path
        if checkpoint and "://" not in str(checkpoint) and not Path(checkpoint).exists():
            sys.exit(f"error: the checkpoint {str(checkpoint)!r} does not exist")
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            sys.exit(f"error: {error}")


def main() -> None:
    # The text is in memory already, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", message=".*does not have many workers")
    warnings.filterwarnings("ignore", message=".*`tensorboardX` has been removed")  # CSV logs will do
    TrainGPT(
        GPT,
        TextData,
        trainer_defaults=trainer_defaults(),
        seed_everything_default=0,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,  # plain hyperparameters load without jsonargparse
    )


if __name__ == "__main__":
    main()
