"""Llama-7B's parameters, with as little computation as uses each of them."""

from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

WIDTH, HIDDEN, VOCABULARY = 4096, 11008, 32000


class Scale(nn.Module):
    """Stands for an RMSNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = Scale()
        self.attention = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in "qkvo"))
        self.mlp_norm = Scale()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mlp_norm(self.attention(self.attention_norm(x)))
        return self.down(self.gate(x) * self.up(x))


class Llama(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.norm = Scale()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens)))).sum()


class AdamModule(LightningModule):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        with torch.device("meta"):
            self.model = Llama(blocks)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class MuonModule(AdamModule):
    """Muon takes whole matrices, so the ranks' chunks are uneven. It takes nothing else."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Muon([param for param in self.parameters() if param.ndim == 2])


class FullyShardModule(AdamModule):
    def configure_model(self) -> None:
        for unit in (*self.model.blocks, self.model):
            fully_shard(unit, mesh=cast(Any, self.device_mesh)["data_parallel"])
