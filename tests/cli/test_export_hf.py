"""`lightning-dp export --format hf`: what Hugging Face's libraries load computes what the run trained."""

import json
import os
import resource
import shutil
import sys
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
import torch
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
)

from lightning_dp.checkpoint.huggingface.record import describe_models
from lightning_dp.cli import main
from tests.support.ranks import run_ranks
from tests.support.training import STRATEGIES, make_strategy, make_trainer

TOKENS = torch.arange(16).view(2, 8) * 7 % 32
SIZES = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
BASES = {
    "llama": {**LLAMA, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, **NO_DROPOUT},  # `Conv1D`, biases
    # Its files have other keys than the model, and a tensor for each expert.
    "mixtral": {**LLAMA, "num_hidden_layers": 1, "num_key_value_heads": 2, "num_local_experts": 11},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    from tokenizers import Tokenizer, models

    root = tmp_path_factory.mktemp("bases")
    for name, sizes in BASES.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES, **sizes))
        model.save_pretrained(root / name, max_shard_size="40KB")
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / "llama")
    return root


class Tuned(pl.LightningModule):
    def __init__(self, base, change=None, **options):
        super().__init__()
        self.options = {"use_kernels": False, **options}  # on a GPU, it would download kernels
        self.base, self.change = base, change or (lambda model: model)

    def configure_model(self):
        torch.manual_seed(0)
        self.model = self.change(AutoModelForCausalLM.from_pretrained(self.base, **self.options))

    def training_step(self, batch):
        tokens = (TOKENS.to(self.device) + batch + self.global_rank) % 32
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def on_train_end(self):
        self.logits = logits_of(self.model, self.device)

    def train_dataloader(self):
        return DataLoader(range(2), batch_size=None)

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], lr=0.02)


@torch.no_grad()
def logits_of(model, device="cpu"):
    """In training mode, without dropout, since bitsandbytes evaluates on a CPU with another kernel."""
    return model.train()(input_ids=TOKENS.to(device), use_cache=False).logits.float().cpu()


def train(module, path, stage=0, **settings):
    trainer = make_trainer("auto" if stage is None else make_strategy(stage, **settings))
    trainer.fit(module)
    trainer.save_checkpoint(path)
    return module.logits


def export(checkpoint, *options, output=None):
    output = output or Path(f"{checkpoint}-export")
    main(["export", str(checkpoint), str(output), "--format", "hf", *map(str, options)])
    return output


def load(folder, base=None):
    if base is not None:
        return PeftModel.from_pretrained(base, folder)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_computes(model, logits, case=""):
    torch.testing.assert_close(logits_of(model), logits, rtol=0, atol=2e-4, msg=lambda why: f"{case}: {why}")


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def lora(*targets, **settings):
    settings = {"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | settings
    return lambda model: get_peft_model(model, LoraConfig(target_modules=list(targets) or None, **settings))


def resized(model):
    model.resize_token_embeddings(37, mean_resizing=False)
    return model


def test_every_strategy_and_format_exports_the_trained_model(bases, tmp_path):
    base = bases / "llama"
    cases = {
        f"{stage}-{kind}-{is_lora}": (stage, kind, is_lora)
        for number, stage in enumerate(STRATEGIES)
        for kind, is_lora in zip(("full", "sharded"), (number % 2 == 0, number % 2 == 1), strict=True)
    } | {"3-sharded-False": (3, "sharded", False), "fsdp2-sharded-True": ("fsdp2", "sharded", True)}

    def run():
        return {
            name: train(
                Tuned(base, lora() if is_lora else None),
                tmp_path / name,
                stage,
                state_dict_type=kind,
                save_trainable_only=is_lora and kind == "sharded",
            )
            for name, (stage, kind, is_lora) in cases.items()
        }

    before = logits_of(load(base))
    for name, logits in run_ranks(2, run)[0].items():
        assert (logits - before).abs().max() > 0.05
        if cases[name][2]:
            folder = export(tmp_path / name)
            assert all(".lora_" in key for key in stored(folder))
            assert_computes(load(folder, load(base)), logits, name)
        folder = export(tmp_path / name, "--merge", "--max-shard-size", "30KB")
        assert_computes(model := load(folder), logits, name)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"].keys() == stored(folder).keys() == stored(base).keys()
        assert not list(folder.glob("adapter*")) and (folder / "generation_config.json").exists()
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == {"a": 0, "b": 1}


def with_trained_norm(model):
    model = lora()(model)
    model.base_model.model.model.norm.weight.requires_grad_(True)
    return model


def injected(model):
    model.add_adapter(LoraConfig(r=2))
    return model


def wrapped(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layers = (model := lora()(model)).base_model.model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    layers[1].forward = layers[1]._orig_mod.forward  # only its keys matter, so spare the compilation
    return model


def other(config):
    return lambda model: get_peft_model(model, config)


ADAPTERS = {
    "conv1d": ("gpt2", lora("c_attn", "c_fc", bias="all")),
    "lora_bias": ("gpt2", lora("c_attn", lora_bias=True, bias="lora_only")),
    "patterns": ("llama", lora(use_rslora=True, rank_pattern={"v_proj": 3}, alpha_pattern={"q_proj": 1})),
    "dora": ("llama", lora("q_proj", "down_proj", use_dora=True)),
    "pissa": ("llama", lora(init_lora_weights="pissa")),
    "tied embedding": ("llama", lora("embed_tokens", task_type=None)),
    "modules_to_save": ("llama", lora(modules_to_save=["lm_head", "norm"])),
    "trainable tokens": ("llama", lora(trainable_token_indices=[3, 7])),
    "resized": ("llama", lambda model: lora()(resized(model))),
    "trained norm": ("llama", with_trained_norm),
    "injected": ("llama", injected),
    "wrapped": ("llama", wrapped),
    "experts": ("mixtral", lora("q_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    "ia3": ("llama", other(IA3Config())),
    "loha": ("llama", other(LoHaConfig(r=2, target_modules=["q_proj"]))),
    "lokr": ("llama", other(LoKrConfig(r=2, target_modules=["q_proj"]))),
}


@pytest.fixture(scope="module")
def trained(bases, tmp_path_factory):
    """The folder of checkpoints, and for each its logits."""
    root = tmp_path_factory.mktemp("trained")

    def run():
        logits = {}
        for name, (base, change) in ADAPTERS.items():
            only = name in ("conv1d", "modules_to_save", "experts")
            logits[name] = train(Tuned(bases / base, change), root / name, save_trainable_only=only)
        return logits

    return root, run_ranks(1, run)[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_right_alone_and_merged(bases, trained, name):
    checkpoint, logits, base = trained[0] / name, trained[1][name], bases / ADAPTERS[name][0]
    model = resized(load(base)) if name == "resized" else load(base)
    assert_computes(load(export(checkpoint), model), logits)
    folder = export(checkpoint, "--merge")
    assert_computes(load(folder), logits)
    is_untied = name in ("tied embedding", "modules_to_save")
    assert stored(folder).keys() == stored(base).keys() | ({"lm_head.weight"} if is_untied else set())
    assert not (is_untied and AutoConfig.from_pretrained(folder).tie_word_embeddings)
    assert (folder / "tokenizer.json").exists() == (base.name == "llama" and name != "resized")


def test_qlora_exports_the_adapter_or_the_dequantised_model(bases, tmp_path, capsys):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    def torchao(kind):
        def quantise(model):
            for layer in model.model.layers:
                if kind == "int8":
                    quantize_(layer.mlp, Int8WeightOnlyConfig())
                for linear in (layer.mlp.up_proj, layer.mlp.down_proj) if kind == "nf4" else ():
                    linear.weight = torch.nn.Parameter(to_nf4(linear.weight.detach(), 16, 16), False)
            return model

        return quantise, {}

    def bitsandbytes(**settings):
        return lambda model: model, {"quantization_config": BitsAndBytesConfig(**settings)}

    base = bases / "llama"
    packed = {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.float32}
    cases = {
        "nf4": (3, "sharded", False, *torchao("nf4")),
        "int8": ("fsdp2", "full", False, *torchao("int8")),
        "bnb 4": ("fsdp2", "sharded", False, *bitsandbytes(load_in_4bit=True, **packed)),
        "bnb 8": (2, "full", False, *bitsandbytes(load_in_8bit=True)),
        "nf4 left out": (1, "full", True, *torchao("nf4")),
        "bnb 4 left out": (3, "sharded", True, *bitsandbytes(load_in_4bit=True, **packed)),
    }

    def run():
        logits = {}
        for name, (stage, kind, only, quantise, options) in cases.items():
            module = Tuned(base, lambda model, q=quantise: lora("q_proj", "up_proj")(q(model)), **options)
            logits[name] = train(
                module, tmp_path / name, stage, state_dict_type=kind, save_trainable_only=only
            )
        return logits

    for name, logits in run_ranks(2, run)[0].items():
        *_, is_left_out, quantise, options = cases[name]
        adapter = export(tmp_path / name, output=tmp_path / "adapter")
        assert all(".lora_" in key for key in stored(adapter))
        assert_computes(
            load(adapter, quantise(AutoModelForCausalLM.from_pretrained(base, **options))), logits, name
        )
        merged = load(export(tmp_path / name, "--merge"))
        assert ("has the base's own weights" in capsys.readouterr().err) == is_left_out
        if name == "bnb 8":  # which also rounds its inputs, so compare with its dequantised weights
            logits = logits_of(
                load(adapter, AutoModelForCausalLM.from_pretrained(base, **options).dequantize())
            )
        assert_computes(merged, logits_of(load(adapter, load(base))) if is_left_out else logits, name)


def test_qlora_of_conv1d_layers_is_merged_the_right_way_round(bases, tmp_path):
    def run():
        config = BitsAndBytesConfig(load_in_4bit=True)
        module = Tuned(bases / "gpt2", lora("c_attn", "c_proj"), quantization_config=config)
        return train(module, tmp_path / "run")

    (logits,) = run_ranks(1, run)
    assert_computes(load(export(tmp_path / "run", "--merge")), logits)


def saved_unfitted(path, **models):
    """A checkpoint of this package with these models as they are."""
    module = pl.LightningModule()
    for name, model in models.items():
        setattr(module, name, model)
    private = describe_models(module, ())
    torch.save({"state_dict": module.state_dict(), "lightning_dp": private}, path)
    return path


def test_experts_dtype_and_generation_config(bases, tmp_path):
    model = load(bases / "mixtral")
    model.generation_config.max_new_tokens = 7
    checkpoint = saved_unfitted(tmp_path / "a.ckpt", model=model)
    torch.testing.assert_close(stored(export(checkpoint)), stored(bases / "mixtral"), rtol=0, atol=0)
    small = load(export(checkpoint, "--dtype", "bfloat16"))
    assert small.generation_config.max_new_tokens == 7
    with torch.no_grad():
        model.lm_head.weight[0, 0] = 1e6
    with pytest.raises(SystemExit, match=r"'lm_head.weight' has values that are too large"):
        export(saved_unfitted(tmp_path / "b.ckpt", model=model), "--dtype", "float16")
    expected = load(bases / "mixtral").bfloat16().state_dict()
    torch.testing.assert_close(small.state_dict(), expected, rtol=0, atol=0)


def test_one_of_several_models_or_adapters_must_be_named(bases, tmp_path, capsys):
    base = bases / "llama"
    policy = lora(init_lora_weights=False)(load(base))
    policy.add_adapter("old", LoraConfig(r=3, target_modules=["k_proj", "v_proj"], init_lora_weights=False))
    checkpoint = saved_unfitted(tmp_path / "a.ckpt", policy=policy, reference=load(base))
    with pytest.raises(SystemExit, match="--strip-prefix with one of: policy, reference"):
        export(checkpoint)
    assert_computes(load(export(checkpoint, "--strip-prefix", "reference.")), logits_of(load(base)))
    assert "leaves out 'policy." in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"--adapter with one of .*: default, old"):
        export(checkpoint, "--strip-prefix", "policy")
    for name in ("default", "old"):
        policy.set_adapter(name)
        options = ("--strip-prefix", "policy", "--adapter", name)
        assert_computes(load(export(checkpoint, *options), load(base)), logits_of(policy))
        assert_computes(load(export(checkpoint, *options, "--merge")), logits_of(policy))


def test_a_checkpoint_of_stock_lightning_needs_the_configs(bases, tmp_path):
    base, plain, adapted = bases / "llama", tmp_path / "plain.ckpt", tmp_path / "lora.ckpt"

    def run():
        module = Tuned(base, with_trained_norm)
        logits = train(Tuned(base), plain, None), train(module, adapted, None)
        module.model.peft_config["default"].save_pretrained(tmp_path / "config")
        return logits

    logits, adapted_logits = run_ranks(None, run)[0]
    for arguments, message in [
        ([plain], "Pass --base"),
        ([plain, "--base", bases / "gpt2"], "right --base"),
        ([adapted, "--base", base], "Pass --adapter-config"),
    ]:
        with pytest.raises(SystemExit, match=message):
            export(*arguments)
    assert_computes(load(export(plain, "--base", base)), logits)
    options = ("--base", base, "--adapter-config", tmp_path / "config")
    assert_computes(load(folder := export(adapted, *options), load(base)), adapted_logits)
    assert [key for key in stored(folder) if ".lora_" not in key] == ["base_model.model.model.norm.weight"]
    assert_computes(load(export(adapted, *options, "--merge")), adapted_logits)


def test_a_hook_may_have_dropped_the_frozen_weights(bases, trained, tmp_path):
    base, logits = bases / "llama", trained[1]["dora"]
    checkpoint = torch.load(trained[0] / "dora")
    checkpoint["state_dict"] = {
        key: value for key, value in checkpoint["state_dict"].items() if "lora" in key
    }
    torch.save(checkpoint, tmp_path / "ours")
    assert_computes(load(export(tmp_path / "ours", "--merge")), logits)
    assert_computes(load(adapter := export(tmp_path / "ours"), load(base)), logits)
    torch.save({"state_dict": checkpoint["state_dict"]}, tmp_path / "stock")
    options = ("--base", base, "--adapter-config", adapter)
    assert_computes(load(export(tmp_path / "stock", *options), load(base)), logits)
    assert_computes(load(export(tmp_path / "stock", *options, "--merge")), logits)


def test_frozen_weights_come_only_from_the_right_base(bases, trained, tmp_path):
    checkpoint, logits = trained[0] / "conv1d", trained[1]["conv1d"]
    model = load(bases / "gpt2")
    model.save_pretrained(tmp_path / "moved")
    model.config.save_pretrained(tmp_path / "config")
    with torch.no_grad():
        model.transformer.h[0].mlp.c_fc.weight.neg_()
    model.save_pretrained(tmp_path / "other")
    for base, message in [("config", "no base model was found"), ("other", "had other values in training")]:
        with pytest.raises(SystemExit, match=message):
            export(checkpoint, "--merge", "--base", tmp_path / base, output=tmp_path / "out")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config", "moved", "other"]
    folder = export(checkpoint, "--merge", "--base", tmp_path / "moved", output=tmp_path / "out")
    assert_computes(load(folder), logits)
    with pytest.raises(SystemExit, match="holds the base model"):
        export(checkpoint, "--base", folder, output=folder)


def test_what_would_load_as_another_model_is_refused(bases, tmp_path):
    def llama():
        return load(bases / "llama")

    with_head, merged, changed = llama(), lora()(llama()), lora()(llama())
    with_head.value = torch.nn.Linear(32, 1)
    changed.base_model.model.value = torch.nn.Linear(32, 1)
    merged.merge_adapter()
    unwritable = llama()
    unwritable.config.callback = object()
    prompt = other(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))(llama())
    for model, options, message in [
        (with_head, [], "'value.weight' and 1 more, which LlamaForCausalLM has no place for"),
        (changed, [], "has no place for"),
        (merged, [], "unmerge_adapter"),
        (unwritable, [], "could not record the model's config"),
        (prompt, [], "PROMPT_TUNING cannot be exported"),
        (lora(init_lora_weights="pissa_niter_2")(llama()), [], "Pass --merge"),
        (lora(alora_invocation_tokens=[1])(llama()), ["--merge"], "ALoraLinearVariant cannot be merged"),
    ]:
        with pytest.raises(SystemExit, match=message):
            export(saved_unfitted(tmp_path / "a.ckpt", model=model), *options)
        assert [file.name for file in tmp_path.iterdir()] == ["a.ckpt"]


def test_a_safetensors_file_does_not_pass_for_a_model(trained, tmp_path, capsys):
    command = ["export", str(trained[0] / "dora"), "--strip-prefix", "model."]
    with pytest.raises(SystemExit, match="--format hf"):
        main([*command, str(tmp_path / "model.safetensors")])
    main([*command, str(tmp_path / "raw.safetensors")])
    assert "has a peft adapter's keys" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["raw.safetensors"]


def test_an_export_replaces_only_an_earlier_export_and_only_when_complete(
    bases, trained, tmp_path, monkeypatch
):
    def contents(folder):
        return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}

    checkpoint, folder = trained[0] / "dora", tmp_path / "out"
    export(checkpoint, "--merge", "--max-shard-size", "30KB", output=folder)
    (folder / "README.md").write_text("mine")
    (folder / "tokenizer_config.json").write_text("mine")
    before = contents(folder)

    def fail(*_):
        raise OSError("No space left on device")

    def rename_all_but_the_config(source, target):
        is_new_config = source.parent.name.startswith(".partial") and source.name == "config.json"
        return (fail if is_new_config else os.rename)(source, target)

    for owner, name, failing in [(os, "fsync", fail), (Path, "rename", rename_all_but_the_config)]:
        with monkeypatch.context() as patches, pytest.raises(SystemExit, match="No space"):
            patches.setattr(owner, name, failing)
            export(checkpoint, "--merge", output=folder)
        assert contents(folder) == before
    after = contents(export(checkpoint, output=folder))
    assert after["README.md"] == after["tokenizer_config.json"] == b"mine"
    kept = {"README.md", "tokenizer.json", "tokenizer_config.json"}
    assert after.keys() == {"adapter_config.json", "adapter_model.safetensors", *kept}
    export(checkpoint, "--tokenizer", bases / "llama", output=folder)
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == {"a": 0, "b": 1}

    shutil.copytree(bases / "gpt2", tmp_path / "model")
    (tmp_path / "config.json").write_text("{}")
    for output in (tmp_path / "model", tmp_path, checkpoint):
        with pytest.raises(SystemExit, match=r"not from an earlier export|a file or a checkpoint"):
            export(checkpoint, output=output)
    assert contents(tmp_path / "model") == contents(bases / "gpt2")


@pytest.mark.skipif(sys.platform != "linux", reason="mapped pages are dropped only on Linux")
def test_memory_holds_a_few_tensors_and_not_the_model(bases, trained, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 2}
    cases = {"full": {}, "sharded": {"state_dict_type": "sharded"}, "adapter": {"save_trainable_only": True}}

    def save():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES, **sizes))
        model.save_pretrained(tmp_path / "base")
        for name, settings in cases.items():
            module = Tuned(tmp_path / "base", lora("q_proj", "up_proj"))
            trainer = make_trainer(make_strategy(0, **settings), limit_train_batches=0)
            trainer.fit(module)
            trainer.save_checkpoint(tmp_path / name, weights_only=True)
        return sum(param.nbytes for param in model.parameters())

    def growth(name):
        export(trained[0] / "dora", "--merge", output=tmp_path / "warm")  # loads the code
        before = psutil.Process().memory_info().rss
        export(tmp_path / name, "--merge", output=tmp_path / "out")
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before

    (model_bytes,) = run_ranks(1, save)
    for name in cases:
        (grown,) = run_ranks(None, growth, name)
        assert grown < model_bytes / 4, name
