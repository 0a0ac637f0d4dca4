"""What to measure, and the command line that says it. Imports nothing heavy."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class BenchmarkError(Exception):
    """A failure whose message tells the user all that is known."""


@dataclass(frozen=True)
class Settings:
    """The defaults are the reference workload, over the wire."""

    contenders: tuple[str, ...] = ()
    device: str = "cpu"
    ranks: int = 2
    transport: str = "p2p"
    precision: str = "32-true"
    compile: str | None = None
    compile_backend: str = "inductor"
    slow_link: bool = False
    model: str = "gpt"
    pretrained: str = "distilbert/distilgpt2"
    tensors: int = 5000
    width: int = 512
    blocks: int = 8
    heads: int = 8
    batch_size: int = 2
    sequence_length: int = 64
    rounds: int = 25
    burst: int = 2
    in_turns: bool = True
    memory: bool = True
    deadline: int = 300
    json: Path | None = None

    @property
    def is_reference(self) -> bool:
        """Whether this is the workload that the targets were set for."""
        workload = "device ranks model precision compile width blocks heads batch_size sequence_length"
        reference = vars(Settings()) | (SUITES[self.link] if self.link in ("gpu", "host") else {})
        if self.device == "cuda":  # where the targets also hold for compiled models
            reference["compile"] = self.compile
        return all(getattr(self, name) == reference[name] for name in workload.split())

    @property
    def link(self) -> str:
        if self.device == "cuda":
            return "gpu"
        if self.slow_link:
            return "slow link"
        if self.transport == "native":
            return "host"
        return "one host" if self.transport in ("auto", "shared_memory") else "wire"


CODECS = ("bf16", "fp16", "fp8", "int8", "int4", "topk", "powersgd")
OURS = ("ldp_ddp", "ldp_zero1", "ldp_zero2", "ldp_zero3", "ldp_fsdp2")
STOCK_DDP = ("ddp", "ddp_view", "ddp_static")
SOCKETS = "_p2p"
"""Ends the name of a strategy of ours that uses sockets, whatever the run's transport."""

_LIGHTNINGS_DEEPSPEED = ("deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")
_OFFLOADED = [f"{name}{stage}_offload_optimizer" for name in ("deepspeed", "ldp_zero") for stage in (2, 3)]
# One timed step a turn is enough where a step takes half a second or more.
_SLOW = {"slow_link": True, "memory": False, "burst": 1}
_ONE_HOST = {"transport": "auto", "memory": False, "burst": 1}
SUITES: dict[str, dict[str, Any]] = {
    "reference": {"transport": "auto"},
    "wire": {},
    # Next to no arithmetic, as for the host beside a fast GPU, and the calls that NCCL gets.
    "host": {
        "transport": "native",
        "contenders": ["limit", "sync_limit", *STOCK_DDP, "fully_shard", *OURS, "ldp_zero3_all"],
        **{"width": 16, "sequence_length": 15, "burst": 10, "memory": False},
    },
    "slow": {**_SLOW, "contenders": ["sync_limit", "ddp_view", "deepspeed3", *OURS]},
    "gpu": {
        "device": "cuda",
        "transport": "auto",
        "contenders": ["limit", "ddp", "ddp_view", "fsdp", "fully_shard", *_LIGHTNINGS_DEEPSPEED, *OURS],
        "precision": "bf16-mixed",
        **{"width": 1024, "blocks": 12, "heads": 16, "batch_size": 4, "sequence_length": 512, "burst": 10},
    },
    "compression": {
        **_SLOW,
        "contenders": [
            *("sync_limit", "ddp_view", "ddp_bf16", "ddp_powersgd"),
            *(f"ldp_{codec}" for codec in (*CODECS, "onebit") if codec != "fp16"),  # which is bf16's twin
        ],
    },
    # What a codec costs on a link that is too fast for it to gain anything.
    "fp8": {**_ONE_HOST, "contenders": ["ldp_ddp", "ldp_fp8", f"ldp_ddp{SOCKETS}", f"ldp_fp8{SOCKETS}"]},
    # Over sockets, like DeepSpeed.
    "offload": {"contenders": _OFFLOADED, "burst": 1},
    # With ZeRO-1 as well it would need about 20 GB.
    "distilgpt2": {
        **_ONE_HOST,
        "model": "gpt2",
        "contenders": ["ddp_view", "fully_shard", "ldp_ddp", "ldp_zero2", "ldp_zero3", "ldp_fsdp2"],
    },
    "compiled": {**_ONE_HOST, "compile": "blocks", "contenders": ["ddp_view", "fully_shard", *OURS]},
    # Three whole outer rounds, in turns of ten steps. Each turn holds one fragment's whole exchange.
    "diloco": {
        **_SLOW,
        "contenders": ["limit", "ldp_diloco", "ldp_diloco_int4", "ldp_streaming"],
        "rounds": 30,
        "burst": 9,
    },
}

_COUNTS = {
    "ranks": "processes of each contender, one thread each",
    "tensors": "parameter tensors of the tiny model",
    "width": "width of the GPT",
    "blocks": "transformer blocks",
    "heads": "attention heads",
    "batch_size": "samples a rank a step",
    "sequence_length": "tokens a sequence",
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
        description="Train one model under each contender; compare step time, bytes sent and peak memory.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--suite", choices=SUITES, help="a set of contenders and settings (default: reference)")
    add("--contenders", nargs="+", metavar="NAME", help="names from the table's first column")
    add("--transport", help="of our strategies (default: auto, but p2p on the wire and the slow link)")
    add("--model", choices=["gpt", "gpt2", "convnet", "tiny"], help=f"default: {Settings.model}")
    add("--pretrained", metavar="NAME", help=f"the gpt2 model or its folder (default: {Settings.pretrained})")
    add("--precision", choices=["32-true", "bf16-mixed", "bf16-true"], help=f"default: {Settings.precision}")
    add("--compile", choices=["model", "blocks"], help="what every contender gives to `torch.compile`")
    add("--compile-backend", metavar="NAME", help=f"default: {Settings.compile_backend}")
    add("--slow-link", action="store_true", help="allow 1 Gbit/s a rank, in a private network namespace")
    for name, meaning in _COUNTS.items():
        flag = "--" + name.replace("_", "-")
        add(flag, type=positive, metavar="N", help=f"{meaning} (default: {getattr(Settings, name)})")
    add("--one-at-a-time", dest="in_turns", action="store_false", help="for what does not fit together")
    add("--no-memory", dest="memory", action="store_false", help="skip the memory pass")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to FILE")

    given = vars(parser.parse_args())
    if given.get("slow_link"):
        given.setdefault("transport", "p2p")
    given = SUITES[given.pop("suite", "reference")] | given
    settings = Settings(contenders=tuple(given.pop("contenders", ())), **given)
    if settings.width % settings.heads:
        parser.error(f"--width ({settings.width}) must be a multiple of --heads ({settings.heads})")
    if settings.json and not settings.json.parent.is_dir():
        parser.error(f"--json: there is no folder {settings.json.parent}")
    return settings
