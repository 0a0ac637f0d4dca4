"""QLoRA as people write it, with transformers and peft."""

import pytest
import torch

from lightning_dp.engine.quantised.module import has_sharded_components
from tests.gpu.support import PLAIN, on_each
from tests.model.test_pretrained import Loaded, peft, save_tiny_llama, transformers
from tests.quantised.cases import ao, state_of
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer

CONFIGS = {
    "bnb nf4": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bnb int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao int8": lambda: transformers.TorchAoConfig(ao.Int8WeightOnlyConfig()),
    "quantize_": lambda: None,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


class PretrainedQLoRA(Loaded):
    kind = "bnb nf4"

    def load(self):
        settings = {
            "dtype": torch.float32,
            "quantization_config": CONFIGS[self.kind](),
            "num_hidden_layers": 2,
        }
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, **settings).train()

    def adapt(self):
        if self.kind == "quantize_":
            ao.quantize_(self.model.model, ao.Int8WeightOnlyConfig())
        if self.kind.startswith("bnb"):
            self.model = peft.prepare_model_for_kbit_training(self.model)
        self.sharded_as_built = sum(map(has_sharded_components, self.parameters()))
        torch.manual_seed(2)
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))

    def on_train_end(self):
        self.sharded = sum(map(has_sharded_components, self.parameters()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_from_pretrained_with_peft_trains_as_in_one_process(folder, kind):
    def run(stage, settings):
        model = PretrainedQLoRA(folder)
        model.kind = kind
        make_trainer("auto" if stage is None else make_strategy(stage, **settings)).fit(model)
        assert model.sharded == (14 if stage in (3, "fsdp2") else 0)
        assert model.sharded_as_built >= model.sharded - 1  # the newest waits for the next parameter
        return state_of(model)

    (expected,) = run_ranks(None, run, None, {})
    assert all(value.any() for name, value in expected.items() if "lora_B" in name)
    for name, results in on_each(2, {n: PLAIN[n] for n in ("ddp", "zero3", "fsdp2")}, run).items():
        torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=1e-5, msg=f"{name}: {{}}".format)
