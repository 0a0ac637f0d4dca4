"""A pipeline gives the weights of one process."""

import importlib
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_dp import WeightedLoss
from lightning_dp.pipeline.placement import balance, place
from tests.pipeline.support import (
    PLAN,
    SCHEDULES,
    VOCABULARY,
    WIDTH,
    Block,
    Tied,
    Tokens,
    assert_match_one_process,
)
from tests.support.example import EXAMPLES


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_schedule(replicas):
    runs = {
        f"{name} {case.__name__}": (case, {"schedule": name}, {})
        for name in SCHEDULES
        for case in (Tokens, Tied)
    }
    assert_match_one_process(runs, 2 * replicas, replicas)


def test_windows_of_any_length_on_three_stages():
    class Deep(Tokens):
        def build(self):
            super().build()
            self.blocks.extend([Block(), Block()])

    runs = {
        f"{name} {length}": (
            Deep,
            {"schedule": name, "pipeline_parallel_size": 3},
            {"accumulate_grad_batches": length},
        )
        for name in SCHEDULES[1:]
        for length in (2, 7)
    }
    assert_match_one_process(runs, 3)


def test_two_by_two_by_two():
    settings = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}
    runs = {name: (Tied, settings | {"schedule": name}, {}) for name in ("1f1b", "zero_bubble")}
    assert_match_one_process(runs, 8, 2)


class Residual(Tokens):
    """The sum is outside the blocks, which also take a learned vector and write to their argument."""

    def build(self):
        self.embed, self.condition = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Conditioned() for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x, condition = self.embed(tokens), self.condition(tokens[:, :1, None].float() / VOCABULARY)
        for block in self.blocks:
            x = x + block(x, condition=condition)["update"]
        return self.head(x * condition)


class Conditioned(Block):
    def forward(self, x, condition):
        return {"update": super().forward(x + condition), "unused": None}


class FrozenStart(Residual):
    def build(self):
        super().build()
        for module in (self.embed, self.condition, *self.blocks[:3]):
            module.requires_grad_(False)


class Checkpointed(Tokens):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


class HeadFirst(Tokens):
    def build(self):
        self.head, self.embed = nn.Linear(WIDTH, VOCABULARY), nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))


class SetByAHook(Tokens):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 + batch_idx / 4

    def forward(self, tokens):
        x = self.embed(tokens) * self.scale
        for block in self.blocks:
            x = block(x)
        return self.head(x) / self.scale**2


@pytest.mark.parametrize("replicas", [1, 2])
def test_other_models(replicas):
    runs = {
        f"{name} {case.__name__}": (case, {"schedule": name}, {})
        for name in ("1f1b", "zero_bubble")
        for case in (Residual, FrozenStart, Checkpointed, HeadFirst, SetByAHook)
    }
    runs["policy"] = (Tokens, {"activation_checkpointing_policy": {Block}}, {})
    runs["split"] = (Tied, {"split_points": ["blocks.3"], "sharding_strategy": "NO_SHARD"}, {})
    runs["by value"] = (
        Tied,
        {"cpu_offload": True},
        {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01},
    )
    assert_match_one_process(runs, 2 * replicas, replicas)


@pytest.mark.parametrize("replicas", [1, 2])
def test_mixed_precision(replicas):
    runs = {name: (Tied, {"schedule": name}, {"precision": "bf16-mixed"}) for name in ("1f1b", "zero_bubble")}
    assert_match_one_process(runs, 2 * replicas, replicas, tolerance=1e-3 if replicas > 1 else 1e-5)


class AppliedTwice(Block):
    def forward(self, x):
        return super().forward(super().forward(x))


class SharedWeights(Tokens):
    def build(self):
        super().build()
        self.blocks = nn.ModuleList(AppliedTwice() for _ in range(4))


class Stateful(Tokens):
    """A step changes buffers before and after the blocks, and draws from a generator of its own."""

    def build(self):
        self.stem = nn.BatchNorm1d(WIDTH, affine=False)
        super().build()
        self.generator = torch.Generator().manual_seed(1)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, tokens):
        self.count += 1
        noise = torch.randn(WIDTH, generator=self.generator) / self.count
        x = self.stem(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        logits = self.head(nn.Sequential(*self.blocks)(x + noise) - noise)
        return logits * (1 + self.centre.lerp_(logits.detach().mean(), 0.5))


class ChangesItsBatch(Tokens):
    def train_dataloader(self):
        return (UserDict(tokens=self.tokens(batch, 0)) for batch in range(4))

    def training_step(self, batch):
        tokens = batch.pop("tokens")
        labels = tokens.clone()
        tokens[:, 1] = 0
        return nn.functional.cross_entropy(self(tokens).flatten(0, 1), labels.flatten())


def test_steps_that_change_their_state_or_batch_or_use_a_weight_twice():
    runs = {"state": (Stateful, {}, {}), "twice": (SharedWeights, {"schedule": "zero_bubble"}, {})}
    runs["batch"] = (ChangesItsBatch, {"schedule": "interleaved"}, {})
    assert_match_one_process(runs)


def test_compiled_blocks_under_the_split_backward():
    settings = {"schedule": "zero_bubble", "compile": {"backend": "aot_eager", "dynamic": True}}
    assert_match_one_process({"compiled": (Tokens, settings, {"max_steps": 1})})


class Weighted(Tokens):
    @classmethod
    def trainer_settings(cls):
        return super().trainer_settings() | {"callbacks": [WeightedLoss()]}

    def training_step(self, batch):
        weights = {replica: (batch + replica) % 3 * 10**replica for replica in self.own_replicas()}
        losses = [self.loss(self.tokens(batch, r)) * w for r, w in weights.items()]
        total = sum(weights.values())
        return {"loss": sum(losses) / torch.tensor(total), "weight": total}  # NaN for a weight of 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_weighted_loss(replicas):
    runs = {name: (Weighted, {"schedule": name}, {}) for name in ("1f1b", "zero_bubble")}
    assert_match_one_process(runs, 2 * replicas, replicas)


def test_a_replica_that_runs_out_of_data():
    class Uneven(Tokens):
        def train_dataloader(self):
            is_short = list(self.own_replicas()) == [1]
            return torch.utils.data.DataLoader(range(6 if is_short else 9), batch_size=None)

        def training_step(self, batch):
            replicas = [replica for replica in self.own_replicas() if replica == 0 or batch < 6]
            return sum(self.loss(self.tokens(batch, r)) for r in replicas) / len(self.own_replicas())

    assert_match_one_process({"1f1b": (Uneven, {}, {})}, 4, 2)


def hugging_face(kind, lora=False):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": 2}
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=32, **sizes)
    else:
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)

    class HuggingFace(Tokens):
        def build(self):
            self.model = transformers.AutoModelForCausalLM.from_config(config).train()
            if lora:
                self.model.gradient_checkpointing_enable()
                self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=2, init_lora_weights=False))

        def loss(self, tokens):
            mask = torch.ones_like(tokens)
            mask[0, 0] = 0
            return self.model(tokens, attention_mask=mask, labels=tokens).loss

    return HuggingFace


@pytest.mark.parametrize("replicas", [1, 2])
def test_llama_gpt2_and_our_gpt(replicas, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    gpt = importlib.import_module("gpt")

    class OurGPT(Tokens):
        def build(self):
            self.model = gpt.GPT(width=WIDTH, depth=4, heads=2)

        def forward(self, tokens):
            return self.model(tokens)

    cases = {"llama": hugging_face("llama"), "gpt2": hugging_face("gpt2"), "ours": OurGPT}
    cases["lora"] = hugging_face("llama", lora=True)
    runs = {
        f"{name} {kind}": (case, {"schedule": name}, {})
        for name in ("1f1b", "zero_bubble")
        for kind, case in cases.items()
    }
    assert_match_one_process(runs, 2 * replicas, replicas)


def test_the_embedding_and_the_head_count_in_the_balance():
    assert balance([1] * 8, 4) == (0, 2, 4, 6)
    assert balance([5, 1, 1, 1, 1, 1], 2) == (0, 1)
    model = Tokens()
    model.blocks.extend([Block(), Block()])
    model.head = nn.Linear(WIDTH, 140)
    placement = place(model, list(model.blocks), 2, 2, None)
    assert placement.starts == (0, 4)
    assert (placement.holders["embed.weight"], placement.holders["head.bias"]) == ((0,), (1,))
