"""The command's options."""

import math
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from lightning_dp.cli.scale.inputs import listed, strategy_names

_EXAMPLE = (
    "Example: lightning-dp scale --devices 1,2,4 --strategies ldp_ddp,ldp_zero2 train.py fit -c base.yaml"
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLE
    parser.usage = "%(prog)s [options] [SCRIPT or CONFIG [its arguments ...]]"
    add = parser.add_argument
    add(
        "command",
        nargs=REMAINDER,
        metavar="SCRIPT",
        help="a LightningCLI script, or a config with class paths; all that follows is passed to it",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    add("-c", "--config", action="append", default=[], metavar="FILE", help="a config to pass to the script")
    _add_movable(parser)


def settle(arguments: Namespace) -> None:
    """Take in what argparse has left for the script: lists with spaces, and options that follow it."""
    while arguments.command and (option := _option_of(arguments.command[0])) and vars(arguments)[option[2:]]:
        _parser(add_arguments).parse_args([option, *arguments.command], arguments)
    words = arguments.command
    end = words.index("--", 1) if "--" in words[1:] else len(words)
    follows = {word.partition("=")[0] for word in words[:end]} & {"--devices", "--strategies"}
    if any(not vars(arguments)[option[2:]] for option in follows):
        spelt_out: list[str] = []
        for word in words[:end]:
            option = _option_of(word)
            spelt_out += [option, word] if option and spelt_out[-2:-1] == [option] else [word]
        _, rest = _parser(_add_movable).parse_known_args(spelt_out, arguments)
        arguments.command = [*rest, *words[end + 1 :]]


def _option_of(word: str) -> str | None:
    return "--devices" if word.isdecimal() else "--strategies" if word in strategy_names() else None


def _parser(add: Callable[[ArgumentParser], None]) -> ArgumentParser:
    parser = ArgumentParser("lightning-dp scale", allow_abbrev=False)
    add(parser)
    return parser


def _add_movable(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--devices",
        type=_counts,
        action="extend",
        metavar="N,N",
        help="devices a node, for each run (default: powers of two up to the GPUs, or up to 4 CPU cores)",
    )
    add(
        "--strategies",
        "--strategy",
        action="append",
        metavar="NAME,FILE",
        help="strategy names and YAML files with a strategy (default: the script's own)",
    )
    add(
        "--num-nodes",
        dest="nodes",
        type=_positive,
        default=1,
        metavar="N",
        help="start the same command on each (default: 1)",
    )
    add(
        "--scaling",
        choices=("weak", "strong"),
        help="weak gives each rank the script's batch (default), strong divides it among the ranks",
    )
    add("--global-batch", type=_positive, metavar="N", help="the batch to divide, if not the script's")
    add("--batch-option", metavar="NAME", help="the script's option for its batch, if not data.batch_size")
    add("--steps", type=_positive, default=30, metavar="N", help="optimizer steps to measure (default: 30)")
    add("--warmup-steps", type=_count, default=5, metavar="N", help="steps before those (default: 5)")
    add("--timeout", type=_seconds, default=600, metavar="SECONDS", help="for each run (default: 600)")
    add(
        "--merge",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="output folders of earlier jobs, or JSON files of ScalingEfficiency, to include",
    )
    add("-o", "--output", type=Path, metavar="FOLDER", help="default: scaling/<date and time>")


def _count(word: str) -> int:
    if not word.isdecimal():
        raise ArgumentTypeError(f"'{word}' is not a whole number")
    return int(word)


def _positive(word: str) -> int:
    if not (number := _count(word)):
        raise ArgumentTypeError("it must be at least 1")
    return number


def _counts(words: str) -> list[int]:
    return [_positive(word) for word in list(listed([words])) or [words]]


def _seconds(word: str) -> float:
    try:
        seconds = float(word)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentTypeError(f"'{word}' is not a positive number of seconds")
    return seconds
