"""Fine-tune a Hugging Face language model on conversations, print a sample, and export the result.

python examples/finetune_hf.py fit --config examples/finetune_hf.yaml [--model.method lora] [--data.path FILE]
"""

import sys
import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from peft import LoraConfig, get_peft_model
from sft_data import Conversations, render
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerBase

from lightning_dp.cli import main as lightning_dp_command

RANKS = 2


class LanguageModel(LightningModule):
    """A causal language model.

    Args:
        name: A name on the Hugging Face Hub, or a folder.
        method: "full" trains every weight. "lora" trains adapters, and "qlora" also keeps the rest in 4 bits.
        learning_rate: By default 5e-5 for "full", and 5e-4 for adapters.
        lora_rank: The rank of the adapters.
        gradient_checkpointing: Whether to recompute each block in backward, which saves its activations.
    """

    def __init__(
        self,
        name: str,
        method: Literal["full", "lora", "qlora"] = "full",
        learning_rate: float | None = None,
        lora_rank: int = 16,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if lora_rank < 1:
            raise ValueError(f"model.lora_rank must be at least 1, not {lora_rank}")
        if learning_rate is not None and not learning_rate >= 0:
            raise ValueError(f"model.learning_rate must be 0 or more, not {learning_rate}")
        self.save_hyperparameters()
        self.name, self.method, self.lora_rank = name, method, lora_rank
        self.gradient_checkpointing = gradient_checkpointing
        usual_rate = 5e-5 if method == "full" else 5e-4
        self.learning_rate = usual_rate if learning_rate is None else learning_rate
        self.model: Any = None

    def configure_model(self) -> None:
        # Loaded here, each tensor is sharded before the next is read. Lightning calls this before every run.
        if self.model is not None:
            return
        dtype = torch.get_default_dtype()  # which follows `Trainer(precision=...)`
        settings: dict[str, Any] = {}
        if self.method == "qlora":
            settings["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        model = AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype, **settings)
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.method != "full":
            rank = self.lora_rank
            lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = get_peft_model(model, lora)
        self.model = model.train()

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.model(input_ids=batch["input_ids"], labels=batch["labels"], use_cache=False).loss

    def training_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        loss = self(batch)
        self.log("loss", loss, prog_bar=True, batch_size=batch["answer_tokens"])
        return {"loss": loss, "weight": batch["answer_tokens"]}  # `WeightedLoss` counts each token equally.

    def validation_step(self, batch: dict[str, Any]) -> None:
        self.log("val_loss", self(batch), prog_bar=True, sync_dist=True, batch_size=batch["answer_tokens"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainable = [param for param in self.parameters() if param.requires_grad]
        return torch.optim.AdamW(trainable, lr=self.learning_rate, weight_decay=0.0, fused=True)

    def answer(self, tokenizer: PreTrainedTokenizerBase, prompt: str, length: int) -> str:
        """Call it on every rank, since a forward pass with sharded weights needs them all."""
        text = render(tokenizer, [{"role": "user", "content": prompt}], for_answer=True)
        inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt").to(self.device)
        self.model.eval()
        tokens = self.model.generate(**inputs, max_new_tokens=length, do_sample=False)[0]
        self.model.train()
        return str(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


class Sample(Callback):
    """Prints the model's answer to a prompt when training ends.

    Args:
        prompt: What the user says.
        length: The most tokens to generate.
    """

    def __init__(self, prompt: str = "Hello!", length: int = 40) -> None:
        if length < 1:
            raise ValueError(f"sample.length must be at least 1, not {length}")
        self.prompt, self.length = prompt, length

    def on_train_end(self, trainer: Any, module: Any) -> None:
        answer = module.answer(trainer.datamodule.tokenizer, self.prompt, self.length)
        module.print(f"\nPrompt: {self.prompt!r}\nAnswer: {answer!r}")


class FineTune(LightningCLI):
    """LightningCLI, with an export after `fit`, and one-line errors for bad input."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] for name in ("fit", "validate")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Sample, "sample")
        parser.link_arguments("model.name", "data.tokenizer")

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (OSError, ValueError, MisconfigurationException) as error:
            sys.exit(f"error: {error}")

    def after_fit(self) -> None:
        folder = Path(self.trainer.default_root_dir)
        checkpoint, export = folder / "final.ckpt", folder / "export"
        self.trainer.save_checkpoint(checkpoint)
        if self.trainer.is_global_zero:
            # The same as running `lightning-dp export ...` in a shell.
            # Without `--tokenizer`, the folder would keep that of an earlier run, perhaps of another model.
            options = ["--format=hf", f"--tokenizer={self.model.name}"]
            lightning_dp_command(["export", str(checkpoint), str(export), *options])


def main() -> None:
    # The data is in memory already, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", message=".*does not have many workers")
    warnings.filterwarnings("ignore", message=".*`tensorboardX` has been removed")  # CSV logs will do
    # Not "auto": a Mac's MPS cannot train in parallel, and each rank needs a GPU of its own.
    accelerator = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
    FineTune(
        LanguageModel,
        Conversations,
        trainer_defaults={"accelerator": accelerator, "devices": RANKS},
        seed_everything_default=0,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,  # plain hyperparameters load without jsonargparse
    )


if __name__ == "__main__":
    main()
