"""Generate the manual's reference from the code. `mkdocs.yml` loads this file."""

import argparse
import html
import inspect
import re
import sys
from pathlib import Path

import griffe

sys.path.insert(0, str(Path(__file__).parents[1]))  # Document this checkout, not an installed copy.

import lightning_dp
from lightning_dp import compression
from lightning_dp.cli import build_parser

PUBLIC = [getattr(module, name) for module in (lightning_dp, compression) for name in module.__all__]
DOCSTRINGS = {f"{cls.__module__}.{cls.__qualname__}": cls.__doc__ for cls in PUBLIC}


class RuntimeDocstrings(griffe.Extension):
    """Use each public class's `__doc__`, to which the shared arguments are appended at import."""

    def on_class_instance(self, *, cls, **_):
        if cls.path in DOCSTRINGS:
            cls.docstring.value = inspect.cleandoc(DOCSTRINGS[cls.path])


def on_page_markdown(markdown, **_):
    """Replace each `<!-- command: NAME -->` with the reference of that subcommand."""
    return re.sub(r"<!-- command: (\w+) -->", lambda match: describe_command(match[1]), markdown)


def describe_command(name):
    # argparse has no public way to list a parser's subcommands or arguments.
    (subcommands,) = build_parser()._subparsers._group_actions
    parser = subcommands.choices[name]
    parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=88)
    formatter = parser.formatter_class(parser.prog)
    lines = [parser.description, "", "```text", parser.format_usage().strip(), "```"]
    for group in parser._action_groups:
        actions = [a for a in group._group_actions if a.dest != "help" and a.help != argparse.SUPPRESS]
        if actions:
            lines += ["", f"| {group.title.capitalize()} | Meaning |", "|---|---|"]
        for action in actions:
            meaning = html.escape(formatter._expand_help(action), quote=False).replace("|", "&#124;")
            lines.append(f"| `{formatter._format_action_invocation(action)}` | {meaning} |")
    if parser.epilog:
        lines += ["", "```text", parser.epilog, "```"]
    return "\n".join(lines)
