"""What every contender trains: a byte-level GPT by default, its batches and its optimizer."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.other_models import IMAGE_SHAPE, TINY_WIDTH, ConvNet, TinyTensors
from benchmarks.settings import Settings

VOCABULARY = 256
ADAMW: dict[str, Any] = {"lr": 3e-4, "fused": True}

_TEXT = bytearray("".join(topics.values()).encode())
_TOKENIZED_CHARACTERS = 100_000  # which is more than a run trains on


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (batch, head, position, channel)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, settings.width)
        self.positions = nn.Embedding(settings.sequence_length, settings.width)
        self.blocks = nn.Sequential(*(Block(settings.width, settings.heads) for _ in range(settings.blocks)))
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, VOCABULARY, bias=False)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of predicting each byte of `batch` from those before it."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        x = self.tokens(inputs) + self.positions(torch.arange(inputs.shape[1], device=batch.device))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def build_model(settings: Settings) -> Any:
    """The same weights on every call. Each model has `blocks`, and takes a batch and returns its loss."""
    torch.manual_seed(0)
    if settings.model == "gpt2":
        from benchmarks.pretrained import PretrainedGPT2  # The others run without transformers.

        return PretrainedGPT2(settings.pretrained)
    if settings.model == "convnet":
        return ConvNet()
    return TinyTensors(settings.tensors) if settings.model == "tiny" else GPT(settings)


def count_parameters(settings: Settings) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_model(settings).parameters())


def build_batches(settings: Settings, rank: int, steps: int) -> list[Tensor]:
    """One rank's batches. The language models' are cut from the English text that ships with Python."""
    generator = torch.Generator().manual_seed(rank)
    if settings.model in ("convnet", "tiny"):
        shape = IMAGE_SHAPE if settings.model == "convnet" else (TINY_WIDTH,)
        return list(torch.randn(steps, settings.batch_size, *shape, generator=generator))
    tokens = torch.frombuffer(_TEXT, dtype=torch.uint8)
    if settings.model == "gpt2":
        from benchmarks.pretrained import tokenize

        tokens = tokenize(settings.pretrained, _TEXT.decode()[:_TOKENIZED_CHARACTERS])
    windows = tokens.unfold(0, settings.sequence_length + 1, 1)
    starts = torch.randint(len(windows), (steps, settings.batch_size), generator=generator)
    return list(windows[starts].long())
