"""A small byte-level GPT. Nothing in it knows which strategy trains it."""

import math

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics.text import Perplexity

VOCABULARY = 256
WARMUP_FRACTION = 0.05
FINAL_LR_FRACTION = 0.1


class Block(nn.Module):
    """Causal self-attention, then a feed-forward layer, each added to the residual stream."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (batch, head, time, channel)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(LightningModule):
    """Predicts the next byte of a text.

    Args:
        width: Channels in the residual stream; a multiple of ``heads``.
        depth: Number of transformer blocks.
        heads: Attention heads in each block.
        context: Bytes that the model sees at once.
        learning_rate: AdamW's peak learning rate, reached after the warm-up.
        weight_decay: AdamW's weight decay, applied to matrices only.
    """

    def __init__(
        self,
        width: int = 128,
        depth: int = 2,
        heads: int = 4,
        context: int = 32,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.1,
    ) -> None:
        super().__init__()
        for name, size in {"width": width, "depth": depth, "heads": heads, "context": context}.items():
            if size < 1:
                raise ValueError(f"model.{name} must be at least 1, not {size}")
        if width % heads:
            raise ValueError(f"model.width ({width}) must be a multiple of model.heads ({heads})")
        for name, rate in {"learning_rate": learning_rate, "weight_decay": weight_decay}.items():
            if not 0 <= rate < math.inf:
                raise ValueError(f"model.{name} must be finite and not negative, not {rate}")
        self.save_hyperparameters()
        self.context = context
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay

        self.byte_embedding = nn.Embedding(VOCABULARY, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        # At torch's default scale of 1, the embeddings drown what the blocks add early in a short run.
        nn.init.normal_(self.byte_embedding.weight, std=0.1)
        nn.init.normal_(self.position_embedding.weight, std=0.1)
        self.perplexity = Perplexity(ignore_index=-100)  # the target that cross_entropy ignores too

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.byte_embedding(tokens) + self.position_embedding(positions)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).float()  # bf16 is too coarse for a softmax

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        loss = F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        inputs, targets = batch
        self.perplexity.update(self(inputs), targets)
        self.log("val_perplexity", self.perplexity, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.learning_rate, betas=(0.9, 0.95), fused=True)
        total_steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, total_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def generate(self, prompt: bytes, length: int, temperature: float = 0.6, seed: int = 0) -> bytes:
        """Return a prompt of at least one byte, followed by ``length`` sampled bytes."""
        generator = torch.Generator().manual_seed(seed)  # every rank draws the same sample
        tokens = list(prompt)
        for _ in range(length):
            logits = self(torch.tensor([tokens[-self.context :]], device=self.device))[0, -1]
            probabilities = (logits.cpu() / temperature).softmax(-1)
            tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
        return bytes(tokens)


def lr_factor(step: int, total_steps: float) -> float:
    """A linear warm-up, then a cosine decay. A run with no end keeps the peak rate."""
    if not 0 < total_steps < math.inf:
        return 1.0
    warmup_steps = math.ceil(WARMUP_FRACTION * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
