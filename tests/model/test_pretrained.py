"""`from_pretrained` in `configure_model`, and what people do to the model there."""

import copy
import os
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_dp.engine.zero3.units import unit_of
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer, weights_of

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def save_tiny_llama(folder):
    sizes = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=6, **sizes))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


class Loaded(pl.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.model, self.whole_share = folder, None, None

    def configure_model(self):
        if self.model is None:
            torch.manual_seed(1)
            self.model = self.load()
            self.adapt()
            sizes = [(param.numel(), unit_of(param) is None) for param in self.parameters()]
            self.whole_share = sum(size for size, is_whole in sizes if is_whole) / sum(s for s, _ in sizes)

    def load(self):
        settings = {"dtype": torch.float32, "use_kernels": False}  # On a GPU it would download kernels.
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, **settings).train()

    def adapt(self):
        pass

    def training_step(self, batch):
        tokens = torch.randint(80, (2, 8), generator=torch.Generator().manual_seed(batch), device="cpu")
        return self.loss(tokens.to(self.device))

    def loss(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def train_dataloader(self):
        return DataLoader(range(2), batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.1)


class Resized(Loaded):
    def adapt(self):
        self.model.resize_token_embeddings(90, mean_resizing=False)


class WithLoRA(Loaded):
    def adapt(self):
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=2, modules_to_save=["lm_head"]))


class Recast(Loaded):
    def adapt(self):
        for param in self.parameters():
            param.data = param.data.double()
        self.model.float()


class WithReference(Loaded):
    def adapt(self):
        self.reference = copy.deepcopy(self.model).requires_grad_(False)
        self.unregistered = [self.load().requires_grad_(False)]
        self.load()

    def loss(self, tokens):
        target = self.reference(tokens).logits + self.unregistered[0].to(self.device)(tokens).logits
        return (self.model(tokens).logits - target).square().mean()


class RankZeroFirst(Loaded):
    def load(self):
        if self.global_rank > 0:
            dist.barrier()
        model = super().load()
        if self.global_rank == 0 and self.trainer.world_size > 1:
            dist.barrier()
        return model


CASES = (Loaded, Resized, WithLoRA, Recast, WithReference, RankZeroFirst)


def fit_each(folder, stage, cases=CASES):
    results = {}
    for case in cases:
        model = case(folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer("auto" if stage is None else make_strategy(stage)).fit(model)
        if stage is not None:
            warned = any("builds the rest of the model whole" in str(each.message) for each in caught)
            assert warned == (case is RankZeroFirst), case
            assert warned or model.whole_share < 0.15, (case, model.whole_share)
        results[case.__name__] = weights_of(model)
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
    return results


@pytest.fixture(scope="module")
def expected(folder):
    return run_ranks(None, fit_each, folder, None)[0]


@pytest.mark.parametrize("stage", [3, "fsdp2"])
def test_the_model_is_sharded_as_it_loads_and_trains_as_in_one_process(stage, folder, expected):
    for results in run_ranks(2, fit_each, folder, stage):
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-5)


def test_a_tensor_is_read_only_once_the_earlier_ones_are_sharded(folder):
    def load():
        from transformers import core_model_loading as loading

        read, place, counts = loading._materialize_copy, loading.set_param_for_module, [0]

        def counting(function, step):
            return lambda *args, **kwargs: (counts.append(counts[-1] + step), function(*args, **kwargs))[1]

        loading._materialize_copy, loading.set_param_for_module = counting(read, 1), counting(place, -1)
        make_trainer(make_strategy("fsdp2")).fit(Loaded(folder))
        return max(counts)

    assert run_ranks(2, load) == [1, 1]
