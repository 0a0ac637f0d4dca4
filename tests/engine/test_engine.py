"""What the engine does when, seen through its traffic and its layout."""

import pytest
import torch
from torch import nn

from lightning_dp.engine.interop.guard import is_guarded
from tests.support import thresholds
from tests.support.ranks import run_ranks
from tests.support.training import STAGES, WIDTH, Case, assert_matches_one_process, fit


class Wide(Case):
    """Eight blocks, defined in another order than they run in."""

    order = (3, 0, 6, 1, 7, 4, 2, 5)

    def build(self):
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2048, bias=False), nn.Linear(2048, WIDTH, bias=False))
            for _ in range(8)
        )

    def features(self, x, batch=0, rank=0):
        for position in self.order:
            x = x + self.blocks[position](x)
        return x

    @property
    def traffic(self):
        return self.trainer.strategy.traffic


ONE_BLOCK = {"bucket_cap_mb": 0.19, "transport": "p2p"}


def seen_by_rank_zero(case, stage, strategy=ONE_BLOCK, **trainer):
    return run_ranks(2, fit, case, 2, stage, strategy, trainer)[0]["seen"]


@pytest.mark.parametrize(
    ("stage", "expected"), [(0, [0, 0, 1]), (1, [0, 0, 1]), (2, [0.5, 0.5, 1]), (3, [1.4375] * 3)]
)
def test_model_sizes_sent_by_micro_batch(stage, expected):
    class Counting(Wide):
        def on_train_batch_end(self, *_):
            self.seen.append(self.traffic.bytes_sent / sum(param.nbytes for param in self.parameters()))

    totals = torch.tensor(seen_by_rank_zero(Counting, stage, accumulate_grad_batches=3))
    assert totals.diff()[2:].tolist() == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_buckets_follow_the_arrival_order_and_leave_during_backward(stage):
    class Watching(Wide):
        def training_step(self, batch):
            before = self.traffic.collectives
            x = self.data(batch, self.global_rank)[0].requires_grad_()
            middle = self.blocks[self.order[0]](x)
            middle.register_hook(lambda _: self.seen.append(self.traffic.collectives - before))
            for position in self.order[1:]:
                middle = middle + self.blocks[position](middle)
            return self.head(middle).square().mean()

    assert seen_by_rank_zero(Watching, stage)[1:] == [7] * 5
    if stage < 2:
        assert seen_by_rank_zero(Watching, stage, {**ONE_BLOCK, "overlap": False}) == [0] * 6


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("stage", [1, 2])
def test_forward_starts_before_later_weights_are_waited_for(stage, overlap):
    class Watching(Wide):
        def on_train_start(self):
            last = self.blocks[self.order[-1]][0].weight
            self.blocks[self.order[0]].register_forward_hook(lambda *_: self.seen.append(is_guarded(last)))

    assert seen_by_rank_zero(Watching, stage, {**ONE_BLOCK, "overlap": overlap})[1:] == [overlap] * 5


def largest_allocations(case, stage, **trainer):
    class Profiled(case):
        def on_train_batch_start(self, batch, index):
            if batch == 3:
                self.profile = torch.profiler.profile(profile_memory=True)
                self.profile.start()

        def on_train_batch_end(self, outputs, batch, index):
            if batch == 4:
                self.profile.stop()
                events = self.profile.profiler.kineto_results.events()
                self.seen = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])

    return seen_by_rank_zero(Profiled, stage, {"bucket_cap_mb": 0.75, "transport": "p2p"}, **trainer)


@pytest.mark.parametrize("stage", STAGES)
def test_a_steady_step_allocates_no_bucket_and_keeps_no_whole_gradients(stage):
    class Fused(Wide):
        def optimizer(self, params):
            return torch.optim.AdamW(params, fused=True)

        def data(self, batch, rank):
            return [tensor[:1] for tensor in super().data(batch, rank)]

    changes = largest_allocations(Fused, stage, gradient_clip_val=0.1)
    weight = 4 * WIDTH * 2048
    assert changes.max() == weight  # what autograd makes
    assert changes.cumsum(0).max() < 3 * weight  # of sixteen


def test_stage_2_keeps_two_full_buckets_and_its_shards():
    class Measuring(Wide):
        def on_train_end(self):
            buckets = self.trainer.strategy._engine.store.buckets
            tensors = [*(bucket.gradients.shard for bucket in buckets), *buckets[0].gradients._staging.idle]
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
            self.seen = sum(storages.values()) / sum(param.nbytes for param in self.parameters())

    assert seen_by_rank_zero(Measuring, 2) == pytest.approx(1 / 2 + 2 / 8, abs=0.01)


def test_stage_3_passes_weights_and_gradients_through_the_same_two_buffers():
    class Measuring(Wide):
        def on_train_end(self):
            idle = self.trainer.strategy._unsharder.buffers.idle
            self.seen = sum(map(len, idle)) / sum(param.nbytes for param in self.parameters())

    assert seen_by_rank_zero(Measuring, 3) == pytest.approx(2 / 8, abs=0.01)


@pytest.mark.parametrize("stage", [2, 3])
def test_large_gradient_shards_are_freed_from_zero_grad_until_their_reduction(stage):
    class Watching(Wide):
        def on_train_start(self):
            self.blocks[self.order[-1]][0].weight.register_hook(lambda _: self.note())

        def note(self):
            buckets = self.trainer.strategy._engine.store.buckets
            held = sum(bucket.gradients._own_shard.untyped_storage().nbytes() for bucket in buckets)
            self.seen.append(round(held / sum(param.nbytes for param in self.parameters()), 1))

    with thresholds.lowered():
        assert seen_by_rank_zero(Watching, stage, accumulate_grad_batches=2) == [0, 0.5] * 3


@pytest.mark.parametrize("stage", STAGES)
def test_all_ranks_start_from_rank_zeros_weights(stage):
    class Differing(Case):
        def setup(self, stage):
            for param in self.parameters():
                param.data += self.global_rank

    assert_matches_one_process(Differing, stage, world_size=3)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_scripted_function_reads_finished_weights(stage):
    class Scripted(Case):
        def forward(self, x, batch=0, rank=0):
            unit = torch.jit.CompilationUnit("def linear(x, w, b):\n    return x @ w.t() + b\n")
            return unit.linear(self.features(x), self.head.weight, self.head.bias)

    assert_matches_one_process(Scripted, stage)
