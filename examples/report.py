"""What a run prints at its end: the perplexity, the checkpoint and a generated sample."""

import math
import sys
from typing import Any
from unicodedata import category

from lightning.pytorch import Callback, LightningModule, Trainer


def printable(sample: bytes, encoding: str) -> str:
    """Make text of a model's bytes, which may be broken UTF-8 or codes that a terminal would obey."""
    text = sample.decode(errors="replace")
    text = "".join(char if category(char) != "Cc" or char in "\n\t" else "\ufffd" for char in text)
    return text.encode(encoding, errors="replace").decode(encoding)


class Report(Callback):
    """Prints the final perplexity, the checkpoint's path and a sample.

    Args:
        prompt: The text that the sample continues.
        length: Bytes to generate.
        temperature: Lower gives safer text, higher more varied.
    """

    def __init__(self, prompt: str = "The ", length: int = 300, temperature: float = 0.6) -> None:
        if not prompt:
            raise ValueError("sample.prompt must not be empty")
        if length < 0:
            raise ValueError(f"sample.length must not be negative, not {length}")
        if not 0 < temperature < math.inf:
            raise ValueError(f"sample.temperature must be finite and above 0, not {temperature}")
        self.prompt = prompt.encode(errors="replace")
        self.length = length
        self.temperature = temperature
        self.sample: bytes | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Lightning validates when it is asked to stop, but not when max_steps ends an epoch early.
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # On every rank and before teardown: with sharded weights, a forward pass needs all the ranks.
        self.sample = pl_module.generate(self.prompt, self.length, self.temperature)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        if self.sample is None:
            print(f"Nothing to train at step {trainer.global_step}: raise --trainer.max_steps to go on.")
            return
        print(f"\nSteps: {trainer.global_step}")
        if (perplexity := trainer.callback_metrics.get("val_perplexity")) is not None:
            print(f"Validation perplexity: {perplexity:.3f} per byte")
        if checkpoint := getattr(trainer.checkpoint_callback, "best_model_path", None):
            print(f"Checkpoint: {checkpoint}")
        print(f"Sample:\n{printable(self.sample, sys.stdout.encoding)}", flush=True)
