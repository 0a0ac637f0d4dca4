"""The planner's memory and traffic against ranks that really train."""

import os

import lightning.pytorch as pl
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import lightning_dp
from benchmarks.planner.holdings import model_state_bytes, plan, storage_bytes
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer

WIDTH, VOCABULARY, TOKENS = 80, 131, 8
STEPS = 3
EXACT = ["ldp_ddp", "ldp_zero1", "ldp_zero2", "ldp_zero3", "ldp_fsdp2"]


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class LanguageModel(pl.LightningModule):
    def __init__(
        self, tied: bool = False, frozen: int = 0, optimizer: str = "AdamW", hidden: int = 3 * WIDTH + 1
    ):
        super().__init__()
        self.optimizer = optimizer
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        for module in [self.embedding, *self.blocks][:frozen]:
            module.requires_grad_(False)

    def training_step(self, batch):
        x = self.embedding(tokens := torch.arange(TOKENS))
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)).float(), tokens)

    def configure_optimizers(self):
        return (getattr(torch.optim, self.optimizer, None) or lightning_dp.LAMB)(self.parameters(), lr=1e-3)


class QuantisedLoRA(LanguageModel):
    def __init__(self):
        from peft import LoraConfig, inject_adapter_in_model
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        super().__init__(hidden=16 * WIDTH)
        inject_adapter_in_model(LoraConfig(r=4, target_modules=["up", "down"]), self.blocks)
        self.requires_grad_(False)
        for name, param in self.named_parameters():
            param.requires_grad_("lora_" in name)
        quantize_(self.blocks, Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))


class Perceptron(pl.LightningModule):
    """Backward has no use for the first layer's weights."""

    def __init__(self):
        super().__init__()
        sizes = [(300, 90), (90, 70), (70, 110), (110, 3)]
        self.layers = nn.Sequential(*(part for size in sizes for part in (nn.Linear(*size), nn.Tanh())))

    def training_step(self, batch):
        return self.layers(torch.ones(2, 300)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


class Scales(pl.Callback):
    def __init__(self):
        self.sent = {}

    def on_train_batch_end(self, trainer, *_):
        strategy = trainer.strategy
        counters = (strategy.traffic, getattr(strategy, "inner_traffic", None))
        self.sent.setdefault(trainer.global_step, [c.bytes_sent if c else 0 for c in counters])
        if trainer.global_step == STEPS:
            self.state = model_state_bytes(trainer)
            if isinstance(strategy, lightning_dp.DiLoCoStrategy):
                parts = strategy._replicas.fit.rounds.parts
                self.state += storage_bytes(t for part in parts for t in (part.anchor, part.momentum))


def train_as_planned(model, model_arguments, rows):
    """Under each row's own YAML. Returns the model state, and the last step's traffic counters."""
    results = {}
    for name, row in rows.items():
        settings = yaml.safe_load(row["yaml"])["trainer"]
        per_node = settings["devices"]
        node, local = divmod(torch.distributed.get_rank(), per_node)
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local))
        chosen = settings.pop("strategy")
        strategy_class = getattr(lightning_dp, chosen["class_path"].rpartition(".")[2])
        strategy = strategy_class(transport="p2p", timeout=60, **chosen.get("init_args", {}))
        trainer = make_trainer(strategy, **settings, max_steps=STEPS, callbacks=[scales := Scales()])
        trainer.fit(model(**model_arguments), DataLoader(range(100), batch_size=None))
        sent = [now - before for now, before in zip(scales.sent[STEPS], scales.sent[STEPS - 1], strict=True)]
        results[name] = (scales.state, *sent)
    return results


def assert_as_planned(names, ranks, *options, model=LanguageModel, **model_arguments):
    given = [part for name, value in model_arguments.items() for part in ("--model-arg", f"{name}={value}")]
    rows = plan(f"{__name__}:{model.__name__}", *given, "--ranks", ranks, "--sync-every", 1, *options)
    rows = {name: rows["strategies"][name] for name in names}
    results = run_ranks(ranks, train_as_planned, model, model_arguments, rows)
    planned, real = {}, {}
    for name, row in rows.items():
        state, sent, sent_inside = map(max, zip(*(result[name] for result in results), strict=True))
        planned[name, "state"] = row["host_state"]["total"] + max(
            rank["model_state"]["total"] for rank in row["pipeline_ranks"] or [row]
        )
        real[name, "state"] = state
        planned[name, "sent"], real[name, "sent"] = row["bytes_sent"], sent + sent_inside
        if "hybrid" in name:  # the backend's own all-reduce, which `traffic` does not count
            planned[name, "sent"] -= row["bytes_sent_between_replicas"]
        if "+tp" in name:  # likewise for the sums among tensor-parallel ranks
            planned[name, "sent"] -= row["bytes_sent_in_tensor_groups"]
        if "diloco" in name:
            planned[name, "between"], real[name, "between"] = row["bytes_sent_between_replicas"], sent
    assert planned == pytest.approx(real, rel=0.02)


def test_every_strategy():
    others = ["ldp_ddp+fp8", "ldp_zero3+fp8", "ldp_ddp+powersgd", "ldp_diloco", "ldp_diloco+int4"]
    assert_as_planned([*EXACT, "ldp_zero3_offload", *others], 2)


def test_masters_tied_weights_and_accumulation_on_three_ranks():
    options = ["--precision", "bf16-true", "--accumulate-grad-batches", 3, "--bucket-cap-mb", 0.1]
    assert_as_planned(EXACT, 3, *options, tied=True)


@pytest.mark.parametrize("options", [("--precision", "bf16-mixed"), ("--activation-checkpointing",)])
def test_frozen_layers(options):
    assert_as_planned(["ldp_zero3", "ldp_fsdp2"], 2, *options, frozen=3)


@pytest.mark.parametrize("optimizer", ["LAMB", "Adafactor"])
def test_optimizers_that_take_whole_tensors(optimizer):
    assert_as_planned(["ldp_zero2"], 3, optimizer=optimizer)


def test_a_model_without_embeddings():
    assert_as_planned(["ldp_zero3", "ldp_fsdp2"], 2, model=Perceptron)


def test_tensor_parallelism_beside_shards():
    plan = [
        "--tensor-parallel-plan=blocks.*.up=colwise_gather_output",
        "--tensor-parallel-plan=blocks.*.down=rowwise_split_input",
    ]
    assert_as_planned(["ldp_fsdp2+tp"], 4, "--tensor-parallel-size=2", *plan, hidden=4 * WIDTH)


@pytest.mark.parametrize(("ranks", "precision"), [(2, "bf16-true"), (4, "bf16-mixed")])
def test_pipelines(ranks, precision):
    options = ["--pipeline-parallel-size=2", "--precision", precision, "--sequence-length", TOKENS]
    assert_as_planned(["ldp_pipeline"], ranks, *options, "--accumulate-grad-batches=2")


def test_lora_on_quantised_weights():
    pytest.importorskip("torchao")
    assert_as_planned(["ldp_zero2", "ldp_zero3", "ldp_fsdp2"], 2, model=QuantisedLoRA)


def test_replicas_of_two_ranks():
    assert_as_planned(["ldp_fsdp2+hybrid", "ldp_diloco"], 4, "--ranks-per-node", 2)


class Llama(pl.LightningModule):
    def __init__(self, config):
        from transformers import LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        self.model = LlamaForCausalLM(config)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def test_the_tensor_plan_for_a_hugging_face_config_trains_like_one_process(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = pytest.importorskip("transformers").LlamaConfig(**sizes, **heads, use_cache=False)
    config.save_pretrained(tmp_path)
    rows = plan(tmp_path, "--ranks=4", "--precision=32", "--tensor-parallel-size=2")["strategies"]
    samples = torch.randint(64, (4, TOKENS), generator=torch.Generator().manual_seed(0))

    def train(name=None):
        strategy, settings = "auto", {"accumulate_grad_batches": 4}
        if name is not None:
            settings = yaml.safe_load(rows[name]["yaml"])["trainer"]
            chosen = settings.pop("strategy")
            strategy = getattr(lightning_dp, chosen["class_path"].rpartition(".")[2])(**chosen["init_args"])
        trainer = make_trainer(strategy, **settings, max_steps=1, use_distributed_sampler=True)
        trainer.fit(Llama(config), DataLoader(samples))
        trainer.save_checkpoint(tmp_path / f"{name}.ckpt")

    names = ["ldp_fsdp2+tp", "ldp_pipeline+tp"]
    run_ranks(4, lambda: list(map(train, names)))
    run_ranks(None, train)
    expected, *others = (torch.load(tmp_path / f"{name}.ckpt")["state_dict"] for name in (None, *names))
    for weights in others:
        torch.testing.assert_close(weights, expected)
