"""A pretrained GPT-2 from Hugging Face, whose head is tied to its embedding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

# So that contenders that train alike end at the same loss.
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


class PretrainedGPT2(nn.Module):
    def __init__(self, name: str) -> None:
        """On the meta device, only the configuration is read."""
        super().__init__()
        config = GPT2Config.from_pretrained(name, use_cache=False, **_NO_DROPOUT)
        self.gpt2: Any = (
            GPT2LMHeadModel(config)
            if torch.get_default_device().type == "meta"
            else GPT2LMHeadModel.from_pretrained(name, config=config, dtype=torch.float32)
        )
        self.train()

    @property
    def blocks(self) -> nn.ModuleList:
        return self.gpt2.transformer.h

    def forward(self, batch: Tensor) -> Tensor:
        logits = self.gpt2(batch[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


def tokenize(name: str, text: str) -> Tensor:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"])
