"""Tiny Hugging Face models with random weights."""

import peft
import torch
import transformers as hf
from torch.utils.data import DataLoader

from tests.support.training import Case

VOCABULARY = 50
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# Named here, since `transformers` imports a model on first use, which each forked rank would repeat.
MODELS = (hf.GPT2LMHeadModel, hf.LlamaForCausalLM, hf.BertForMaskedLM, hf.T5ForConditionalGeneration)
MODELS += (hf.ViTForImageClassification, hf.MixtralForCausalLM)


class HuggingFace(Case):
    batches = 3

    def build(self):
        del self.blocks, self.head
        self.model = self.make().train()

    def inputs(self, batch, rank):
        generator = torch.Generator().manual_seed(1000 * batch + rank)
        tokens = torch.randint(3, VOCABULARY, (2, 5), generator=generator).to(self.device)
        return {"input_ids": tokens, "labels": tokens}

    def loss(self, batch, rank):
        return self.model(**self.inputs(batch, rank)).loss


class Generating(HuggingFace):
    """Ranks generate different lengths, of which the first tokens are compared."""

    def val_dataloader(self):
        return DataLoader(range(1), batch_size=None)

    def validation_step(self, batch):
        prompt, length = self.inputs(batch, 0)["input_ids"], 2 + 2 * self.global_rank
        tokens = self.model.generate(
            input_ids=prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False, pad_token_id=0
        )
        self.seen.append(tokens[:, : tokens.shape[1] - 2 * self.global_rank])


class GPT2(Generating):
    def make(self):
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": VOCABULARY}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **no_dropout, bos_token_id=1, eos_token_id=2))


class LlamaWithGradientCheckpointing(Generating):
    def make(self):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
        model.gradient_checkpointing_enable()
        return model


class BertWithReentrantCheckpointing(HuggingFace):
    def make(self):
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **SIZES, **NO_DROPOUT))
        model.gradient_checkpointing_enable({"use_reentrant": True})
        return model


class T5(Generating):
    def make(self):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(vocab_size=VOCABULARY, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config)


class ViT(HuggingFace):
    def make(self):
        return hf.ViTForImageClassification(hf.ViTConfig(image_size=4, patch_size=2, **SIZES, **NO_DROPOUT))

    def inputs(self, batch, rank):
        x, y = self.data(batch, rank)
        return {"pixel_values": x.view(1, 3, 4, 4), "labels": (y[:1, 0] > 0).long()}


class MixtureOfExperts(Generating):
    def make(self):
        return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=8, num_experts_per_tok=2))


class LoRA(Generating):
    def make(self):
        model = LlamaWithGradientCheckpointing.make(self)
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, config)

    def validation_step(self, batch):
        with self.model.disable_adapter():
            self.seen.append(self.loss(batch, 0))
        self.model.merge_adapter()
        super().validation_step(batch)
        self.model.unmerge_adapter()


CASES = [
    GPT2,
    LlamaWithGradientCheckpointing,
    BertWithReentrantCheckpointing,
    T5,
    ViT,
    MixtureOfExperts,
    LoRA,
]
