"""Run the GPT example as a user does, and check what it reports."""

import contextlib
import math
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from examples.gpt import GPT
from examples.text_data import TextData
from tests.support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "The naïve café owner counts her cups.\nThen she counts them again.\n" * 20
TINY = [
    "--model.width=16",
    "--model.heads=2",
    "--model.context=16",
    "--model.learning_rate=0.02",
    "--data.batch_size=4",
    "--data.batches_per_epoch=4",
    "--sample.length=20",
]


def run_example(folder, *arguments, environment=()):
    process = subprocess.Popen(
        [sys.executable, EXAMPLES / "train_gpt.py", "fit", *TINY, *arguments],
        cwd=folder,
        env={
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **dict(environment),
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        # The whole process group, or a hung second rank would outlive the test.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_forked(folder, *arguments):
    """As an external launcher would start it, but without each interpreter's start-up."""

    def rank():
        os.chdir(folder)
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [str(EXAMPLES / "train_gpt.py"), "fit", *TINY, *arguments]
        with tempfile.TemporaryFile("w+") as stdout, contextlib.redirect_stdout(stdout):
            runpy.run_path(sys.argv[0], run_name="__main__")
            stdout.seek(0)
            return stdout.read()

    return subprocess.CompletedProcess(arguments, 0, "".join(run_ranks(2, rank)), "")


def train(run, text_file, steps, *arguments):
    """Run the example, check what it reports, and return its perplexity and checkpoint."""
    folder = text_file.parent
    result = run(folder, f"--data.path={text_file}", f"--trainer.max_steps={steps}", *arguments)
    assert result.returncode == 0, result.stderr
    [perplexity] = map(float, re.findall(r"^Validation perplexity: (\S+)", result.stdout, re.MULTILINE))
    [checkpoint] = map(folder.joinpath, re.findall(r"^Checkpoint: (.+)", result.stdout, re.MULTILINE))
    [sample] = result.stdout.split("Sample:\n")[1:]

    assert checkpoint.is_relative_to(folder / "runs")
    assert torch.load(checkpoint, weights_only=True)["global_step"] == steps
    model = GPT.load_from_checkpoint(checkpoint, map_location="cpu", weights_only=True)
    assert perplexity < 128  # guessing scores 256
    assert perplexity == pytest.approx(perplexity_in_one_process(model, text_file), rel=1e-3)
    assert sample.startswith("The ") and len(sample) > 10
    return perplexity, checkpoint


@torch.no_grad()
def perplexity_in_one_process(model, text_file):
    tokens = TextData(str(text_file), context=model.context).val_tokens.long()
    windows = tokens[:-1].split(model.context)
    assert len(windows) % 2, "the set should not divide by the ranks"
    logits = torch.cat([model(window[None])[0] for window in windows])
    return math.exp(F.cross_entropy(logits, tokens[1:]))
