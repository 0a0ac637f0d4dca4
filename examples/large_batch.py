"""Train on scikit-learn's digits at a base batch and at 32 times that, for the same number of epochs.

    python examples/large_batch.py

Each optimizer's rate is the best of a grid at the base batch (`--tune` shows it). The large batch uses it
as it is, or scaled. One process does, since the weights depend on the global batch and not on the ranks.
"""

import argparse
import contextlib
import io
import logging
import statistics
import warnings
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from lightning_dp import LAMB, LRScaling

BASE_BATCH, LARGE_BATCH = 8, 256
TRAINING_SAMPLES, VALIDATION_SAMPLES = 1024, 256
OPTIMIZERS = {
    "SGD": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    "LAMB": lambda params, lr: LAMB(params, lr),
}
BASE_RATES = {"SGD": 0.005, "LAMB": 0.00125}


class Recipe(NamedTuple):
    optimizer: str
    batch: int
    rule: str | None = None
    warms_up: bool = False


RECIPES = {
    "SGD, base batch": Recipe("SGD", BASE_BATCH),
    "SGD, not scaled": Recipe("SGD", LARGE_BATCH),
    "SGD, linear, no warm-up": Recipe("SGD", LARGE_BATCH, "linear"),
    "SGD, linear, warm-up": Recipe("SGD", LARGE_BATCH, "linear", warms_up=True),
    "SGD, sqrt, warm-up": Recipe("SGD", LARGE_BATCH, "sqrt", warms_up=True),
    "LAMB, base batch": Recipe("LAMB", BASE_BATCH),
    "LAMB, not scaled": Recipe("LAMB", LARGE_BATCH),
    "LAMB, linear, warm-up": Recipe("LAMB", LARGE_BATCH, "linear", warms_up=True),
    "LAMB, sqrt, warm-up": Recipe("LAMB", LARGE_BATCH, "sqrt", warms_up=True),
}


class Classifier(pl.LightningModule):
    def __init__(self, optimizer: str, lr: float) -> None:
        super().__init__()
        self.optimizer_name, self.lr = optimizer, lr
        hidden = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(2)]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.optimizer_name](self.parameters(), self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def load_data() -> tuple[TensorDataset, ...]:
    """Training, validation and test sets."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([TRAINING_SAMPLES, TRAINING_SAMPLES + VALIDATION_SAMPLES])
    return tuple(TensorDataset(images[part], labels[part]) for part in parts)


def train(recipe: Recipe, lr: float, data: TensorDataset, epochs: int, seed: int) -> Classifier:
    torch.manual_seed(seed)
    model = Classifier(recipe.optimizer, lr)
    batches = BatchSampler(RandomSampler(data), recipe.batch, drop_last=False)
    warmup_steps = epochs * len(batches) // 4 if recipe.warms_up else 0
    scaling = [LRScaling(BASE_BATCH, recipe.rule, warmup_steps)] if recipe.rule else []
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=scaling, barebones=True)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, DataLoader(data, batch_size=None, sampler=batches))
    return model


@torch.no_grad()
def evaluate(model: Classifier, data: TensorDataset) -> tuple[float, float]:
    """The loss, and the accuracy in percent."""
    images, labels = data.tensors
    logits = model.layers(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return nn.functional.cross_entropy(logits, labels).item(), 100 * accuracy.item()


def compare(epochs: int, seeds: int) -> None:
    training, _, test = load_data()
    print(
        "| Recipe | Batch | Steps | Rate | Test loss | Test accuracy, % (range) |\n|---|---|---|---|---|---|"
    )
    for name, recipe in RECIPES.items():
        models = [
            train(recipe, BASE_RATES[recipe.optimizer], training, epochs, seed) for seed in range(seeds)
        ]
        losses, accuracies = zip(*(evaluate(model, test) for model in models), strict=True)
        exponent = {None: 0, "sqrt": 0.5, "linear": 1}[recipe.rule]
        rate = BASE_RATES[recipe.optimizer] * (recipe.batch / BASE_BATCH) ** exponent
        accuracy = f"{statistics.fmean(accuracies):.1f} ({min(accuracies):.1f} to {max(accuracies):.1f})"
        cells = (recipe.batch, models[0].global_step, f"{rate:.3g}", f"{statistics.fmean(losses):.3f}")
        print("|", " | ".join(map(str, (name, *cells, accuracy))), "|", flush=True)


def tune(epochs: int, seeds: int) -> None:
    training, validation, _ = load_data()
    for optimizer, chosen in BASE_RATES.items():
        for lr in (chosen * 2.0**power for power in (-1, 0, 1)):
            models = (
                train(Recipe(optimizer, BASE_BATCH), lr, training, epochs, seed) for seed in range(seeds)
            )
            loss = statistics.fmean(evaluate(model, validation)[0] for model in models)
            print(f"{optimizer} at {lr:g}: validation loss {loss:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tune", action="store_true", help="try other rates at the base batch")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    warnings.filterwarnings("ignore", "LRScaling multiplies")  # one recipe leaves out the warm-up on purpose
    (tune if arguments.tune else compare)(arguments.epochs, arguments.seeds)


if __name__ == "__main__":
    main()
