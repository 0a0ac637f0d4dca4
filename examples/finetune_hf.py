"""Fine-tune a Hugging Face language model with sharded weights, and load the result with `from_pretrained`.

python examples/finetune_hf.py --strategy ldp_fsdp2
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import Strategy
from text_data import builtin_text
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_dp import FSDP2Strategy, ZeROStrategy
from lightning_dp.cli import main as lightning_dp_command

VALIDATION_SEQUENCES = 16


class LanguageModel(LightningModule):
    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self) -> None:
        # Loaded here, the weights reach the device only as shards. Lightning calls this before every run.
        if not hasattr(self, "model"):
            self.model = AutoModelForCausalLM.from_pretrained(self.hparams["name"]).train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: Tensor) -> Tensor:
        return self(tokens)

    def validation_step(self, tokens: Tensor) -> None:
        self.log("val_loss", self(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"], fused=True)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ldp_zero3", "ldp_fsdp2"], default="ldp_zero3")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("runs/finetune_hf"))
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--batch-size", type=int, default=2, help="sequences on each rank")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    return parser.parse_args()


def make_strategy(name: str) -> Strategy:
    """Neither needs a wrap policy: they find the transformer's blocks."""
    if name == "ldp_zero3":
        return ZeROStrategy(stage=3, state_dict_type="sharded")
    return FSDP2Strategy(state_dict_type="sharded")


def main() -> None:
    arguments = parse_arguments()
    seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(builtin_text(), verbose=False).input_ids)
    sequences = tokens.unfold(0, arguments.context, arguments.context)
    held_out, training = sequences[:VALIDATION_SEQUENCES], sequences[VALIDATION_SEQUENCES:]
    validation = DataLoader(list(held_out), arguments.batch_size)

    module = LanguageModel(arguments.model, arguments.learning_rate)
    trainer = Trainer(
        strategy=make_strategy(arguments.strategy),
        accelerator="cuda" if torch.cuda.device_count() >= arguments.devices else "cpu",
        devices=arguments.devices,
        max_steps=arguments.steps,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    (before,) = trainer.validate(module, validation, verbose=False)
    trainer.fit(module, DataLoader(list(training), arguments.batch_size, shuffle=True))
    checkpoint, export = arguments.output / "sharded.ckpt", arguments.output / "export"
    trainer.save_checkpoint(checkpoint)
    (after,) = trainer.validate(module, validation, verbose=False)
    if not trainer.is_global_zero:
        return

    module.model.config.save_pretrained(export)
    tokenizer.save_pretrained(export)
    # The same as running `lightning-dp export ...` in a shell.
    lightning_dp_command(
        ["export", str(checkpoint), str(export / "model.safetensors"), "--strip-prefix=model."]
    )
    with torch.no_grad():
        exported = AutoModelForCausalLM.from_pretrained(export)(held_out, labels=held_out).loss
    print(f"Validation loss before: {before['val_loss']:.4f}")
    print(f"Validation loss after: {after['val_loss']:.4f}")
    print(f"Validation loss of the export: {exported:.4f}")


if __name__ == "__main__":
    main()
