"""Language models on batches of varying length, under a pipeline and in one process for all replicas."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp import PipelineStrategy
from tests import simulated_gpu
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer, weights_of

VOCABULARY, WIDTH = 40, 16
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x.cumsum(1) / x.shape[1])).tanh())


class Tokens(pl.LightningModule):
    """A batch is a number, from which `tokens` makes any replica's inputs. The last window is short."""

    batches, accumulation = 9, 4

    def __init__(self, replicas=1):
        super().__init__()
        self.replicas, self.seen = replicas, []
        torch.manual_seed(0)
        self.build()

    def build(self):
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": cls.accumulation, "gradient_clip_val": 0.3}

    def tokens(self, batch, replica):
        generator = torch.Generator().manual_seed(100 * batch + replica)
        shape = (2, 3 + (batch + replica) % 4)
        return torch.randint(VOCABULARY, shape, generator=generator, device="cpu").to(self.device)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def loss(self, tokens):
        return nn.functional.cross_entropy(
            self(tokens)[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()
        )

    def own_replicas(self):
        strategy = self.trainer.strategy
        return [strategy.data_parallel_rank] if self.trainer.world_size > 1 else range(self.replicas)

    def training_step(self, batch):
        losses = [self.loss(self.tokens(batch, replica)) for replica in self.own_replicas()]
        return sum(losses) / len(losses)

    def train_dataloader(self):
        return DataLoader(range(self.batches), batch_size=None)

    def configure_optimizers(self):
        # A large eps, since Adam would otherwise hide a wrong gradient scale.
        params = [param for param in self.parameters() if param.requires_grad]
        return torch.optim.AdamW(params, lr=0.02, eps=0.05, weight_decay=0.1)


class Tied(Tokens):
    def build(self):
        super().build()
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        return super().forward(tokens) * self.temperature


def pipeline(**settings):
    return PipelineStrategy(**hardware.common_settings() | settings)


def fit(case, replicas=1, strategy=None, trainer=None, ckpt_path=None):
    """`strategy` is a pipeline's settings, another strategy, or None for stock Lightning."""
    model = case(replicas)
    chosen = pipeline(**strategy) if isinstance(strategy, dict) else strategy or "auto"
    make_trainer(chosen, **case.trainer_settings() | (trainer or {})).fit(model, ckpt_path=ckpt_path)
    return {"weights": {name: w.float() for name, w in weights_of(model).items()}, "seen": model.seen}


def assert_match_one_process(runs, ranks=2, replicas=1, tolerance=1e-5):
    """`runs` has a case, a pipeline's settings and a Trainer's under each name. They share their ranks."""

    def fit_each(is_oracle):
        results = {}
        for name, (case, strategy, trainer) in runs.items():
            try:
                results[name] = fit(case, replicas, None if is_oracle else strategy, trainer)
                simulated_gpu.finish()
            except Exception as error:
                raise RuntimeError(f"in {name}") from error
        return results

    (expected,) = run_ranks(None, fit_each, True)
    for results in run_ranks(ranks, fit_each, False, deadline=240):
        torch.testing.assert_close(results, expected, rtol=0, atol=tolerance)
    for name, (case, *_) in runs.items():
        start = case(replicas).state_dict()
        assert (
            any(not torch.equal(start[key].float(), expected[name]["weights"][key]) for key in start)
            or not start
        )
