"""Train one module under a strategy, and in one stock process that averages all ranks' losses."""

import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from lightning_dp import BucketedDDPStrategy, FSDP2Strategy, ZeROStrategy
from tests.support import hardware
from tests.support.ranks import run_ranks

STAGES = (0, 1, 2, 3)
STRATEGIES = (*STAGES, "fsdp2")
WIDTH = 12


def make_strategy(stage, **settings):
    """The buckets are tiny, so that a small model has several, and slices cut through tensors."""
    settings = hardware.common_settings() | settings
    if stage == "fsdp2":
        return FSDP2Strategy(**settings)
    settings.setdefault("bucket_cap_mb", 1 / 1024)
    if stage == 3:
        settings.setdefault("persistence_threshold", 16)
    return ZeROStrategy(stage, **settings) if stage else BucketedDDPStrategy(**settings)


def make_trainer(strategy="auto", **settings):
    warnings.filterwarnings("ignore", module=r"lightning\.")
    defaults = {
        "accelerator": hardware.accelerator,
        "devices": hardware.trainer_devices(),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    return pl.Trainer(strategy=strategy, **{**defaults, **settings})


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH + 7), nn.Tanh(), nn.Linear(WIDTH + 7, WIDTH))


class Case(pl.LightningModule):
    """A batch is just a number, from which `data` makes any rank's inputs."""

    batches = 6

    def __init__(self, world_size=1):
        super().__init__()
        self.world_size = world_size
        self.seen = []
        """Whatever else must come out the same as in one process."""
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 3)
        self.build()

    def build(self):
        pass

    @classmethod
    def trainer_settings(cls):
        return {}

    def data(self, batch, rank):
        generator = torch.Generator().manual_seed(1000 * (batch + 100 * self.current_epoch) + rank)
        return [
            torch.randn(4, size, generator=generator, dtype=torch.float32).to(self.device, self.dtype)
            for size in (WIDTH, 3)
        ]

    def features(self, x, batch=0, rank=0):
        for layer in self.blocks:
            x = x + layer(x)
        return x

    def forward(self, x, batch=0, rank=0):
        return self.head(self.features(x, batch, rank))

    def loss(self, batch, rank):
        x, y = self.data(batch, rank)
        return nn.functional.mse_loss(self(x, batch, rank), y)

    def over_ranks(self, loss, batch):
        """This rank's loss or, in one process, the mean of all ranks' losses."""
        if self.trainer.world_size == self.world_size:
            return loss(batch, self.global_rank)
        losses = [value for rank in range(self.world_size) if (value := loss(batch, rank)) is not None]
        return sum(losses) / self.world_size if losses else None

    def training_step(self, batch):
        return self.over_ranks(self.loss, batch)

    def train_dataloader(self):
        return DataLoader(range(self.batches), batch_size=None)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())

    def optimizer(self, params):
        # A large eps, since Adam would otherwise hide a wrong gradient scale.
        return torch.optim.AdamW(params, lr=0.02, eps=0.05, weight_decay=0.1)


def whole(tree):
    """With ordinary tensors for FSDP2's shards. Call it on all ranks."""
    return tree_map_only(DTensor, lambda shard: shard.full_tensor(), tree)


def weights_of(module):
    return {name: tensor.detach().cpu().clone() for name, tensor in whole(module.state_dict()).items()}


def fit(case, world_size, stage, strategy=None, trainer=None, ckpt_path=None):
    """Train in this process; `stage=None` is stock Lightning."""
    model = case(world_size)
    chosen = "auto" if stage is None else make_strategy(stage, **strategy or {})
    make_trainer(chosen, **{**case.trainer_settings(), **(trainer or {})}).fit(model, ckpt_path=ckpt_path)
    return {"weights": weights_of(model), "seen": whole(model.seen)}


def one_process(case, world_size, **settings):
    return run_ranks(None, fit, case, world_size, None, **settings)[0]


def assert_matches_one_process(case, stage, world_size=2, tolerance=1e-5, strategy=None, trainer=None):
    expected = one_process(case, world_size, trainer=trainer)
    results = run_ranks(world_size, fit, case, world_size, stage, strategy, trainer)
    assert_same(results, expected, tolerance)
    assert_trained(case, world_size, expected)


def assert_all_match_one_process(case, strategies, world_size=2):
    """In one set of ranks, against one run of the oracle."""

    def fit_under_each():
        results = []
        for strategy in strategies:
            try:
                results.append(fit(case, world_size, strategy))
            except Exception as error:
                raise RuntimeError(f"under strategy {strategy!r}") from error
        return results

    if not strategies:
        return
    expected = one_process(case, world_size)
    by_strategy = zip(*run_ranks(world_size, fit_under_each), strict=True)
    for strategy, results in zip(strategies, by_strategy, strict=True):
        try:
            assert_same(results, expected)
        except AssertionError as error:
            raise AssertionError(f"under strategy {strategy!r} on {world_size} ranks: {error}") from None
    assert_trained(case, world_size, expected)


def assert_trained(case, world_size, result):
    start = {name: value for name, value in case(world_size).state_dict().items() if not is_lazy(value)}
    end = result["weights"]
    assert any(
        name not in end or not torch.allclose(start[name].float(), end[name].float()) for name in start
    )


def assert_same(results, expected, tolerance=1e-5):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
