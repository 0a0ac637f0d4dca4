"""The Hugging Face example, on a tiny GPT-2 in a local folder."""

import contextlib
import io
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support.ranks import run_ranks

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_gpt2")
    characters = ["<|endoftext|>", "Ġ", "Ċ", *map(chr, range(33, 127))]  # GPT-2's space and newline
    vocabulary = {character: number for number, character in enumerate(characters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary),
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("strategy", ["ldp_zero3", "ldp_fsdp2"])
def test_the_export_is_the_fine_tuned_model(strategy, tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings = [f"--strategy={strategy}", f"--model={tiny_gpt2}", f"--output={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["finetune_hf.py", *settings, "--steps=10", "--learning-rate=0.01"])
    import finetune_hf

    def run():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            finetune_hf.main()
        return output.getvalue()

    before, after, exported = map(float, re.findall(r"Validation loss.*: (\S+)", run_ranks(2, run)[0]))
    assert after < before - 0.5
    assert exported == pytest.approx(after, abs=2e-4)
    assert (tmp_path / "sharded.ckpt").is_dir()
