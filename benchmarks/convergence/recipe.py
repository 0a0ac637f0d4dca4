"""What is trained, and how. Imports nothing heavy."""

from dataclasses import dataclass
from functools import partial

from benchmarks.settings import CODECS, Settings

BASELINE = "ddp"
METHODS = (
    *(BASELINE, *CODECS, "topk_tuned", "powersgd_tuned", "onebit"),
    *("diloco", "diloco_int4", "streaming", "ddp_muon", "diloco_int4_muon"),
)
MODEL = partial(Settings, width=160, blocks=2, heads=4, batch_size=4, sequence_length=64)


@dataclass(frozen=True)
class Recipe:
    steps: int = 800
    validations: int = 8
    lr: float = 3e-3
    muon_lr: float = 3e-3
    sync_every: int = 20
    outer_lr: float = 0.7
    outer_momentum: float = 0.6
