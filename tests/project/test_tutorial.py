"""Follow the tutorial in order, as a reader would, and compare what it prints with what the page shows."""

import io
import os
import re
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from lightning_dp.cli import main
from tests.support.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def run_command(folder, program, *arguments):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    with redirect_stdout(io.StringIO()) as output:
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            assert program == "lightning-dp"
            main(arguments)
    return output.getvalue()


def ranks_of(script):
    """The ranks are forked, since Lightning's launcher would import torch again in each of them."""
    devices = re.search(r"strategy=.*devices=(\d+)", script.read_text())
    return int(devices[1]) if devices else None


def test_the_tutorial_prints_what_it_shows(tmp_path):
    shown_losses = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        first_line, _, rest = text.strip().partition("\n")
        if language == "python":
            (tmp_path / first_line.removeprefix("# ")).write_text(text)
            continue
        assert language == "console"
        command = shlex.split(first_line.removeprefix("$ "))
        ranks = ranks_of(tmp_path / command[1]) if command[0] == "python" else None
        output = run_ranks(ranks, run_command, tmp_path, *command)[0]
        if rest.startswith("Loss: "):
            shown_losses.append(float(rest.removeprefix("Loss: ")))
            (printed,) = re.findall(r"Loss: ([\d.]+)", output)
            assert float(printed) == pytest.approx(shown_losses[-1], abs=1.5e-4), command
        else:
            assert rest in output
    one_device, two_ranks, halfway, resumed, exported = shown_losses
    assert one_device == two_ranks == resumed == exported < halfway
