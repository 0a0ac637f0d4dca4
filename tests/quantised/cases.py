"""Models with frozen quantised weights and LoRA adapters, for each kind of quantised weight."""

import pytest
import torch
from torch import nn

from lightning_dp.engine.quantised.weights import is_quantised, quantised_weights
from tests.gpu.support import on_each
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer, whole

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")
to_nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor").to_nf4

WIDTH = 64


def nf4(linear):
    linear.weight = nn.Parameter(to_nf4(linear.weight.detach(), 16, 256), requires_grad=False)
    return linear


def by_config(config):
    def quantise(linear):
        ao.quantize_(linear, config)
        return linear

    return quantise


def bnb_layer(kind, **settings):
    """bitsandbytes quantises the layer when it is moved to its device."""
    return lambda linear: kind(linear.in_features, linear.out_features, **settings)


KINDS = {
    "nf4": nf4,
    "int8": by_config(ao.Int8WeightOnlyConfig()),
    "int4": by_config(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "fp8": by_config(ao.Float8WeightOnlyConfig()),
    "bnb fp4": bnb_layer(bnb.nn.Linear4bit, compress_statistics=False),
    "bnb nf4 in bf16": bnb_layer(
        bnb.nn.LinearNF4, compute_dtype=torch.bfloat16, quant_storage=torch.bfloat16
    ),
    "bnb nf4 in fp32": bnb_layer(bnb.nn.LinearNF4, quant_storage=torch.float32),
    "bnb int8": bnb_layer(bnb.nn.Linear8bitLt, has_fp16_weights=False),
}


class LoRA(nn.Module):
    def __init__(self, quantise):
        super().__init__()
        self.base = quantise(nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


class QLoRA(Case):
    """Each block has a layer of each of `kinds`."""

    batches = 3
    kinds = tuple(KINDS)
    seed = 0

    def build(self):
        torch.manual_seed(self.seed)
        self.embed = nn.Linear(12, WIDTH)
        self.blocks = nn.ModuleList(self.make_block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)

    def make_block(self):
        return Block([LoRA(KINDS[kind]) for kind in self.kinds])

    def features(self, x, batch=0, rank=0):
        return super().features(self.embed(x))


class Block(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


def bytes_of(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8)


def state_of(module):
    """The float weights, and the bytes of all components of the quantised ones. Call it on all ranks."""
    floats = whole({n: p.detach() for n, p in module.named_parameters() if not is_quantised(p)})
    parts = {
        f"{weight.names[0]} {name}": bytes_of(part)
        for weight in quantised_weights(module)
        for name, part in weight.components().items()
    }
    return {name: value.cpu().float().clone() for name, value in floats.items()} | parts


def train(case, world_size, stage, strategy=None, trainer=None, ckpt_path=None, save_to=None):
    """Train in this process; `stage=None` is stock Lightning."""
    model = case(world_size)
    chosen = "auto" if stage is None else make_strategy(stage, **strategy or {})
    trainer = make_trainer(chosen, **trainer or {})
    trainer.fit(model, ckpt_path=ckpt_path)
    if save_to is not None:
        trainer.save_checkpoint(save_to)
    return state_of(model)


def assert_match(case, variants, size=2, atol=1e-5, oracle=None, **trainer):
    (expected,) = run_ranks(None, train, oracle or case, size, None, trainer=trainer)
    outcomes = on_each(size, variants, lambda stage, settings: train(case, size, stage, settings, trainer))
    for name, results in outcomes.items():
        for result in results:
            torch.testing.assert_close(result, expected, rtol=0, atol=atol, msg=f"{name}: {{}}".format)
