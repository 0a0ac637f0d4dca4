import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file

from lightning_dp.cli import main
from tests.checkpoint.test_checkpoints import FORMATS, Saved, assert_close, final_weights
from tests.support.ranks import run_ranks
from tests.support.training import Case, weights_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "saved.ckpt"
    weights = run_ranks(2, final_weights, Saved, "zero3", {"state_dict_type": "sharded"}, save=path)[0]
    return str(path), weights


@pytest.mark.usefixtures("plain_install")
def test_the_full_file_resumes_under_a_stock_trainer(tmp_path, folder):
    output = tmp_path / "full.ckpt"
    subprocess.run([sys.executable, "-m", "lightning_dp.cli", "export", folder[0], output], check=True)
    assert_close(weights_of(Saved.load_from_checkpoint(output, weights_only=True)), folder[1], 0)
    (resumed,) = run_ranks(None, final_weights, Saved, "stock", resume=output, max_epochs=2)
    assert_close(resumed, run_ranks(None, final_weights, Saved, "stock", max_epochs=2)[0])


@pytest.mark.quick
def test_safetensors_hold_a_tied_weight_once(tmp_path, folder):
    main(["export", folder[0], str(tmp_path / "model.safetensors")])
    expected = {key: value for key, value in folder[1].items() if key != "blocks.2.2.weight"}
    assert_close(load_file(tmp_path / "model.safetensors"), expected, 0)


def test_from_pretrained_loads_the_export(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )

    class Language(Case):
        def build(self):
            self.model = GPT2LMHeadModel(config)

        def loss(self, batch, rank):
            tokens = (torch.arange(8)[None] + batch + rank) % 20
            return self.model(tokens, labels=tokens).loss

    for kind in FORMATS:
        path, output = tmp_path / f"{kind}.ckpt", tmp_path / kind
        weights = run_ranks(2, final_weights, Language, "zero3", {"state_dict_type": kind}, save=path)[0]
        main(["export", str(path), str(output / "model.safetensors"), "--strip-prefix", "model."])
        config.save_pretrained(output)
        model, report = GPT2LMHeadModel.from_pretrained(output, output_loading_info=True)
        assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
        expected = {key.removeprefix("model."): value for key, value in weights.items() if "model." in key}
        assert_close(weights_of(model), expected, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.ckpt", "out.ckpt"], "not found: missing.ckpt"),
        ([".", "../out.ckpt"], "it is not a checkpoint"),
        (["FOLDER", "FOLDER"], "the checkpoint itself"),
        (["FOLDER", "."], "is a folder"),
        (["FOLDER", "out.ckpt", "--strip-prefix", "head"], "needs a .safetensors output"),
        (["FOLDER", "out.safetensors", "--strip-prefix", "net."], "They start with: blocks, head"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, folder, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["export", *(folder[0] if word == "FOLDER" else word for word in arguments)])
    assert not list(tmp_path.iterdir())


def test_pickled_objects_need_trust(tmp_path):
    weights = {"a": torch.ones(3, dtype=torch.bfloat16), "b": torch.tensor(2), "c": torch.ones(0, 2)}
    torch.save({"state_dict": weights, "hyper_parameters": Fraction(1, 2)}, tmp_path / "in.ckpt")
    command = ["export", str(tmp_path / "in.ckpt"), str(tmp_path / "out.safetensors")]
    with pytest.raises(SystemExit, match="--trust"):
        main(command)
    main([*command, "--trust"])
    assert_close(load_file(tmp_path / "out.safetensors"), weights, 0)
