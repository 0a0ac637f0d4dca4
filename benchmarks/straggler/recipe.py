"""What is trained, and how. Imports nothing heavy."""

from dataclasses import dataclass

from benchmarks.settings import Settings

BASELINE = "ddp"
METHODS = (BASELINE, "async", "backup")
MODEL = Settings(ranks=4, width=48, blocks=1, heads=2, batch_size=4, sequence_length=32)


@dataclass(frozen=True)
class Recipe:
    steps: int = 320
    """Under DDP. Every method trains on the samples of that many steps, each once."""
    sleep_ms: float = 100.0
    slowdown: float = 3.0
    lr: float = 3e-3
