"""`WeightedLoss` against one stock process that trains on each step's batches put together."""

import math
import warnings

import lightning.pytorch as pl
import pytest
import torch
import transformers as hf
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import post_localSGD_hook
from torch.utils.data import DataLoader

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy, GradientNoiseScale, WeightedLoss
from tests.callbacks.test_noise_scale import Known
from tests.engine.test_offload import offloading
from tests.support.cases_breadth_hugging_face import DECODER, VOCABULARY
from tests.support.ranks import run_ranks
from tests.support.stock import TENSOR_PARALLEL, any_strategy
from tests.support.training import WIDTH, Case, assert_same, make_strategy, make_trainer
from tests.support.weighted import FarApart, Masked, assert_match_joined_batches, fit_weighted

OURS = {"ddp": (0, {}), "zero1": (1, {}), "zero2": (2, {}), "zero3": (3, {}), "fsdp2": ("fsdp2", {})}
ALL = OURS | {"stock": ("ddp", {})}
ALONE = {"one device": (None, {})}


def test_a_step_is_that_of_the_joined_batch_before_hooks_and_clipping():
    class Watched(Masked):
        def on_before_optimizer_step(self, optimizer):
            warnings.filterwarnings("error", ".*gathers whole gradients")
            if hasattr(self.trainer.strategy, "gradient_norm"):
                self.seen.append(self.trainer.strategy.gradient_norm())
            else:
                self.seen.append(nn.utils.get_total_norm([param.grad for param in self.parameters()]))

    offloaded = {"zero2 cpu": (2, offloading("cpu")), "zero3 nvme": (3, offloading("nvme", "nvme"))}
    assert_match_joined_batches(Watched, ALL | offloaded, 3, gradient_clip_val=2.0, tolerance=2e-5)
    assert_match_joined_batches(Watched, ALONE, None, gradient_clip_val=2.0, tolerance=2e-5)


def test_a_step_sends_a_few_numbers_more_and_no_gradient_or_weight():
    def traffic(stage, callbacks):
        trainer = make_trainer(make_strategy(stage), callbacks=callbacks, accumulate_grad_batches=4)
        trainer.fit(Masked(2))
        return trainer.strategy.traffic.bytes_sent

    def extra_bytes():
        return [traffic(stage, [WeightedLoss()]) - traffic(stage, []) for stage in (1, 3, "fsdp2")]

    steps, exchanges, three_doubles = 2, 2, 24
    assert run_ranks(2, extra_bytes) == [[steps * exchanges * three_doubles] * 3] * 2


def test_steps_of_one_batch_some_of_which_have_no_weight():
    assert_match_joined_batches(type("Unaccumulated", (Masked,), {"window": 1}), ALL)


def test_nan_activations_of_a_batch_without_weight_reach_no_kind_of_gradient():
    class Poisoned(Masked):
        def build(self):
            self.table, self.gain = nn.Embedding(2, WIDTH, sparse=True), nn.Parameter(torch.tensor(1.0))

        def mean_loss(self, x, y, mask):
            outside_its_block = self.blocks[0][0].weight[0]
            x = self.gain * x + self.table(mask.long()) + outside_its_block
            return super().mean_loss(x * (mask.sum() / mask.sum()), y, mask)

        def optimizer(self, params):
            return torch.optim.SGD(params, lr=0.02)

    assert_match_joined_batches(Poisoned, ALL)


def test_ranks_without_a_batch_or_a_loss_count_as_weight_zero():
    class Uneven(Masked):
        """No rank has a loss in the first window's last batch. Rank 1 ends in the middle of the second."""

        tokens = ((1, 0), (8, 2), (0, 0), (0, 5), (3, 8), (5, 0), (2, 0), (4, 0))

        def train_dataloader(self):
            return DataLoader(range(5 if self.global_rank else self.batches), batch_size=None)

        def training_step(self, batch):
            return super().training_step(batch) if self.tokens[batch][self.global_rank] else None

    class Replayed(Uneven):
        """A step that communicates makes an idle rank run its last batch again."""

        def training_step(self, batch):
            self.trainer.strategy.barrier()
            return super().training_step(batch)

    assert_match_joined_batches(Uneven, OURS)
    assert_match_joined_batches(Replayed, {name: OURS[name] for name in ("zero1", "fsdp2")})


def test_replicas_and_tensor_parallel_groups_count_each_batch_once():
    class Divisible(Masked):
        tokens = tuple((*row, row[0]) for row in Masked.tokens)

        def build(self):
            self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))])

    assert_match_joined_batches(Divisible, {"split": ("fsdp2", TENSOR_PARALLEL)}, ranks=4, size=2)
    hybrid = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}
    assert_match_joined_batches(Divisible, {"hybrid": ("fsdp2", hybrid)}, ranks=4)


def test_llama_with_masked_labels():
    class Llama(Masked):
        def build(self):
            del self.blocks, self.head
            self.model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)).train()
            self.model.gradient_checkpointing_enable()

        def data(self, batch, rank):
            ids = torch.randint(
                VOCABULARY, (1, 9), generator=torch.Generator().manual_seed(10 * batch + rank)
            )
            return ids, torch.arange(9)[None] > 8 - self.tokens[batch][rank]

        def mean_loss(self, ids, mask):
            return self.model(input_ids=ids, labels=ids.where(mask, -100)).loss

    assert_match_joined_batches(Llama, ALL)


def test_fp16_takes_weights_that_are_orders_of_magnitude_apart():
    assert_match_joined_batches(FarApart, ALL, precision="16-true", tolerance=5e-3)
    assert_match_joined_batches(FarApart, {"codec": (2, {"compression": "fp16"})}, tolerance=1e-3)

    class Scaled(FarApart):
        """A step that overflowed would be skipped, and so miss the oracle's weights."""

        @classmethod
        def trainer_settings(cls):
            return {
                "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
            }

    assert_match_joined_batches(Scaled, ALL, tolerance=5e-3)


def test_compressed_gradients_stay_close_and_a_resume_changes_no_bit():
    compressed = {"ddp": (0, {"compression": "int8"}), "zero3": (3, {"compression": "int8"})}
    assert_match_joined_batches(FarApart, compressed, tolerance=5e-3)

    def train():
        saving = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        options = {"max_epochs": 2, "enable_checkpointing": True}
        straight = fit_weighted(FarApart, 2, *compressed["ddp"], callbacks=[saving], **options)
        return straight, fit_weighted(FarApart, 2, *compressed["ddp"], ckpt_path="epoch=0.ckpt", max_epochs=2)

    for straight, resumed in run_ranks(2, train):
        assert_same([resumed], straight, 0)


def test_a_line_search_gets_the_weighted_loss():
    class Searching(Masked):
        batches, window, exact_precision = 2, 1, "64-true"

        def optimizer(self, params):
            return torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")

    variants = {name: ALL[name] for name in ("stock", "zero2", "fsdp2")}
    assert_match_joined_batches(Searching, variants, 3, precision="64-true", tolerance=1e-8)


def test_the_noise_scale_is_that_of_the_weighted_step():
    class Padded(Known):
        """A batch of 16 samples has 9 or 30 tokens, so a sample has one token on average."""

        def training_step(self, batch, batch_idx):
            tokens = 30 if batch_idx % 3 == 1 else 9
            return {"loss": super().training_step(range(tokens)), "weight": tokens}

    def train():
        noise = GradientNoiseScale()
        make_trainer(callbacks=[noise, WeightedLoss()], accumulate_grad_batches=3).fit(Padded(180))
        return noise.noise_scale

    assert run_ranks(None, train) == [pytest.approx(100, rel=0.1)]


class Returning(Case):
    batches = 2

    def training_step(self, batch):
        return self.output(self.loss(batch, 0))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda loss: loss, "returned a Tensor"),
        (lambda loss: {"loss": loss, "weight": 1}, r"'tokens': tokens.*dict of \['loss', 'weight'\]"),
        (lambda loss: {"loss": loss, "tokens": -1}, "returned -1 as 'tokens'"),
        (lambda loss: {"loss": loss, "tokens": torch.tensor(math.nan)}, "returned nan"),
        (lambda loss: {"loss": loss, "tokens": torch.ones(2)}, r"shape \(2,\)"),
        (lambda loss: {"loss": loss, "tokens": None}, "returned None"),
    ],
)
def test_a_bad_weight_is_named_and_leaves_the_trainer_as_it_was(output, message):
    def train():
        model, trainer = Returning(), make_trainer(callbacks=[WeightedLoss("tokens")])
        model.output = output
        with pytest.raises(ValueError, match=message):
            trainer.fit(model)
        assert "training_step" not in vars(trainer.strategy)

    run_ranks(None, train)


def test_what_cannot_honour_it_refuses_before_training():
    def train():
        manual = Masked(2)
        manual.setup = lambda stage: setattr(manual, "automatic_optimization", False)
        for strategy, model, count, message in (
            (make_strategy(0), manual, 1, "manual optimization"),
            (make_strategy(0), Masked(2), 2, "several"),
            (AsyncDPStrategy(), Masked(2), 1, "no step waits for all ranks"),
            (DiLoCoStrategy(), Masked(2), 1, "no step waits for all ranks"),
            (any_strategy("model_parallel"), Masked(2), 1, "ModelParallelStrategy accumulates"),
            (DDPStrategy(ddp_comm_hook=post_localSGD_hook), Masked(2), 1, "ddp_comm_hook"),
        ):
            trainer = make_trainer(strategy, callbacks=[WeightedLoss() for _ in range(count)])
            with pytest.raises(ValueError, match=message):
                trainer.fit(model)

    run_ranks(2, train)
