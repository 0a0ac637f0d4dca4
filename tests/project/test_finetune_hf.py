"""The fine-tuning example, on a tiny Llama in a local folder."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.support.ranks import run_ranks

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LINE = json.dumps({"prompt": "a b", "completion": "c"})


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def make_tokenizer(template=TEMPLATE):
    characters = ["<|endoftext|>", "Ġ", "Ċ", *map(chr, range(33, 127))]  # GPT-2's space and newline
    vocabulary = {character: number for number, character in enumerate(characters)}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=template)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llama"), make_tokenizer()
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def finetune(base, folder, *arguments):
    """Run the example from `folder`, where it writes `runs/`. Return what it printed."""
    import finetune_hf

    files = [f"--config={EXAMPLES / 'finetune_hf.yaml'}", f"--data.path={EXAMPLES / 'orders.jsonl'}"]
    small = [f"--model.name={base}", "--model.learning_rate=0.003", "--sample.length=3"]
    quiet = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
    sys.argv = ["finetune_hf.py", "fit", *files, *small, *quiet, "--trainer.accelerator=cpu", *arguments]
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        finetune_hf.main()
    return output.getvalue()


def exported_model(base, folder, method):
    export = folder / "runs/finetune_hf/export"
    if method == "full":
        return transformers.AutoModelForCausalLM.from_pretrained(export)
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), export)


@torch.no_grad()
def validation_loss(model, base):
    from sft_data import Conversations, collate

    batch = collate(Conversations(str(EXAMPLES / "orders.jsonl"), str(base)).validation)
    return model(input_ids=batch["input_ids"], labels=batch["labels"]).loss


@pytest.mark.parametrize(
    ("method", "strategy"), [("full", None), ("lora", "ldp_fsdp2"), ("qlora", None)], ids=str
)
def test_a_resumed_run_exports_the_same_fine_tuned_model(method, strategy, base, tmp_path):
    settings = [f"--model.method={method}", "--trainer.max_steps=14"]
    settings += [f"--trainer.strategy={strategy}"] if strategy else []
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"

    def run_twice():
        printed = finetune(base, whole, *settings)
        torch.distributed.barrier()
        (checkpoint,) = (whole / "runs/finetune_hf/checkpoints").iterdir()
        finetune(base, resumed, *settings, f"--ckpt_path={checkpoint}")
        return printed

    assert "Answer:" in run_ranks(2, run_twice)[0]
    first, second = (exported_model(base, folder, method) for folder in (whole, resumed))
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=1e-6)
    before = validation_loss(transformers.AutoModelForCausalLM.from_pretrained(base), base)
    assert validation_loss(first, base) < before - 0.2


def test_a_run_replaces_the_tokenizer_of_an_earlier_export(base, tmp_path):
    export = tmp_path / "runs/finetune_hf/export"
    make_tokenizer("the template of another model").save_pretrained(export)
    run_ranks(1, finetune, base, tmp_path, "--trainer.devices=1", "--trainer.max_steps=1")
    assert transformers.AutoTokenizer.from_pretrained(export).chat_template == TEMPLATE


@pytest.mark.parametrize("option", ["--model.lora_rank=0", "--model.learning_rate=-1"])
def test_a_bad_number_is_named_before_the_ranks_start(option, base, tmp_path):
    def run():
        with pytest.raises(SystemExit, match=f"error: {option[2:].partition('=')[0]} must be"):
            finetune(base, tmp_path, option)

    run_ranks(None, run)


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_only_the_answers_are_labelled(template):
    from sft_data import IGNORED, collate, encode

    tokenizer = make_tokenizer(template)
    turns = zip(
        ["system", "user", "assistant", "user", "assistant"], ["S", "Q", "A a", "R", "B"], strict=True
    )
    example = encode(tokenizer, [{"role": role, "content": content} for role, content in turns], 100)
    answers = [label for label in example[1] if label != IGNORED]
    assert tokenizer.decode(answers) == "A a<|endoftext|>B<|endoftext|>"
    assert collate([example, (example[0][:2], example[1][:2])])["answer_tokens"] == len(answers)


def read(tmp_path, content):
    from sft_data import read_examples

    (tmp_path / "data.jsonl").write_bytes(content)
    return read_examples(str(tmp_path / "data.jsonl"), make_tokenizer(), 40)


def test_a_file_from_windows_reads_the_same(tmp_path):
    clean = read(tmp_path, f"{LINE}\n{LINE}\n".encode())
    assert len(clean) == 2
    assert read(tmp_path, f"{LINE}\r\n\r\n{LINE}".encode("utf-8-sig")) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINE.encode("utf-16"), "not UTF-8"),
        (f"{LINE}\n{LINE},".encode(), "line 2: it is not one JSON object"),
        (b'{"text": "a"}', "line 1: expected"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
        (json.dumps({"prompt": "a" * 50, "completion": "b"}).encode(), "raise data.max_length"),
    ],
)
def test_a_bad_line_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
