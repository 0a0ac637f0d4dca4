"""The `lightning-dp` command, with one module for each subcommand."""

import argparse
from collections.abc import Sequence

from lightning_dp.cli import export, launch, plan, scale


def main(argv: Sequence[str] | None = None) -> None:
    arguments = build_parser().parse_args(argv)
    arguments.run(arguments)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-dp")
    subcommands = parser.add_subparsers(required=True, dest="subcommand")
    for module in (plan, scale, export, launch):
        subparser = subcommands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,  # a later flag would make an abbreviation ambiguous
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser
