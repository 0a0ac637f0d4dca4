"""What to measure, and the command line that says it. Imports nothing heavy."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class BenchmarkError(Exception):
    """A failure whose message tells the user all that is known."""


@dataclass(frozen=True)
class Settings:
    """The defaults are the reference benchmark."""

    contenders: tuple[str, ...] = ()
    ranks: int = 2
    transport: str = "p2p"
    precision: str = "32-true"
    slow_link: bool = False
    width: int = 512
    blocks: int = 8
    heads: int = 8
    batch_size: int = 2
    sequence_length: int = 64
    rounds: int = 9
    burst: int = 3
    memory: bool = True
    deadline: int = 300
    json: Path | None = None

    @property
    def is_reference(self) -> bool:
        """Whether this is the workload that the targets were set for."""
        workload = "ranks transport precision width blocks heads batch_size sequence_length"
        return all(getattr(self, name) == getattr(Settings, name) for name in workload.split())


CODECS = ("bf16", "fp16", "fp8", "int8", "int4", "topk", "powersgd")

_SLOW = {"slow_link": True, "memory": False}
SUITES: dict[str, dict[str, Any]] = {
    "reference": {},
    "compression": {
        **_SLOW,
        "contenders": ["limit", "ddp_view", *(f"ldp_{codec}" for codec in (*CODECS, "onebit"))],
        "rounds": 5,
    },
    # Two whole rounds, in turns of ten steps. Each turn holds one fragment's exchange, from start to end.
    "diloco": {
        **_SLOW,
        "contenders": ["limit", "ldp_diloco", "ldp_diloco_int4", "ldp_streaming"],
        "rounds": 20,
        "burst": 9,
    },
}

_COUNTS = {
    "ranks": "processes of each contender, one thread each",
    "width": "width of the GPT",
    "blocks": "transformer blocks",
    "heads": "attention heads",
    "batch_size": "sequences a rank a step",
    "sequence_length": "bytes a sequence",
    "rounds": "turns that each contender takes",
    "burst": "timed steps a turn",
    "deadline": "seconds that a start or a turn may take before it counts as a hang",
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_settings() -> Settings:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Train one GPT under each contender; compare step time, bytes sent and peak memory.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--suite", choices=SUITES, help="a set of contenders and settings (default: reference)")
    add("--contenders", nargs="+", metavar="NAME", help="names from the table's first column")
    add("--transport", help=f"transport of our strategies (default: {Settings.transport})")
    add("--precision", choices=["32-true", "bf16-mixed", "bf16-true"], help=f"default: {Settings.precision}")
    add("--slow-link", action="store_true", help="allow 1 Gbit/s a rank, in a private network namespace")
    for name, meaning in _COUNTS.items():
        flag = "--" + name.replace("_", "-")
        add(flag, type=positive, metavar="N", help=f"{meaning} (default: {getattr(Settings, name)})")
    add("--no-memory", dest="memory", action="store_false", help="skip the memory pass")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to FILE")

    given = vars(parser.parse_args())
    given = SUITES[given.pop("suite", "reference")] | given
    settings = Settings(contenders=tuple(given.pop("contenders", ())), **given)
    if settings.width % settings.heads:
        parser.error(f"--width ({settings.width}) must be a multiple of --heads ({settings.heads})")
    if settings.json and not settings.json.parent.is_dir():
        parser.error(f"--json: there is no folder {settings.json.parent}")
    return settings
