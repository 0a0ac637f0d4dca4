"""What a steady step of FSDP2Strategy leaves out, and that it still notices when a step is different."""

import gc
import weakref
from unittest.mock import Mock

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fsdp2.test_fsdp2 import assert_matches, fit
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, Case


class Skips(Case):
    """Every fourth step leaves out a weight or a block, on one rank and later on all."""

    batches = 16

    def features(self, x, batch=0, rank=0):
        is_different = batch % 4 == 3 and (rank == 1 or batch >= 8)
        first = self.blocks[0](x)
        x = x + (first.detach() if is_different and batch % 8 == 3 else first)
        if not (is_different and batch % 8 == 7):
            x = x + self.blocks[1](x)
        return x + self.blocks[2](x)

    def on_after_backward(self):
        self.seen.append([param.grad is None for param in self.parameters()])


@pytest.mark.parametrize("sharding", ["FULL_SHARD", "NO_SHARD"])
def test_a_weight_that_no_rank_has_used_has_no_gradient(sharding):
    assert_matches(Skips, sharding_strategy=sharding)


def test_a_new_hook_sees_no_gradient_of_a_skipped_block():
    class Hooked(Skips):
        def on_train_batch_start(self, batch, index):
            if index == 15:
                for number in (0, 1):
                    weight = next(self.blocks[number].parameters())
                    weight.register_post_accumulate_grad_hook(lambda _, n=number: self.seen.append(n))

    for result in run_ranks(2, fit, Hooked, 2):
        assert [entry for entry in result["seen"] if isinstance(entry, int)] == [0]


def test_a_gradient_that_one_rank_clears_between_two_backwards_is_noticed():
    class Clears(Case):
        batches = 12

        @classmethod
        def trainer_settings(cls):
            return {"accumulate_grad_batches": 6}

        def on_before_backward(self, loss):
            if (self.trainer.fit_loop.batch_idx, self.global_rank) == (4, 1):
                self.blocks[0].zero_grad()

    with pytest.raises(RankError, match="zero_grad"):
        run_ranks(2, fit, Clears, 2)


def test_more_blocks_bring_no_more_negotiations():
    def steady_step(blocks):
        class Deep(Case):
            batches = 5

            def build(self):
                self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(blocks))

            def features(self, x, batch=0, rank=0):
                for block in self.blocks:
                    x = x + block(x)
                return x

            def on_train_batch_end(self, *_):
                self.seen.append(self.trainer.strategy._control.negotiations)

        seen = fit(Deep, 2)["seen"]
        return seen[4] - seen[3]

    shallow, deep = run_ranks(2, lambda: (steady_step(3), steady_step(9)))[0]
    assert shallow == deep


def test_a_block_of_two_dtypes_and_odd_sizes():
    class Odd(Case):
        def build(self):
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(WIDTH, 1), nn.PReLU(), nn.Linear(1, WIDTH, bias=False))
                for _ in range(3)
            )

    assert_matches(Odd, ranks=3, tolerance=5e-3, trainer={"precision": "bf16-mixed"})


@pytest.mark.parametrize("sharding", ["FULL_SHARD", "NO_SHARD"])
def test_a_blocks_divide_factor_and_all_reduce_hook_are_honoured(sharding):
    class Scales(Case):
        def on_train_start(self):
            if self.trainer.world_size > 1:
                self.blocks[0].set_gradient_divide_factor(0.5)
                self.blocks[1].set_all_reduce_hook(lambda mean: mean.mul_(3))
                return
            for block, factor in zip(self.blocks, (4, 3, 1), strict=True):
                for param in block.parameters():
                    param.register_hook(lambda gradient, factor=factor: gradient * factor)

    assert_matches(Scales, sharding_strategy=sharding)


def test_a_blocks_custom_reduce_scatter_is_refused():
    class Customises(Case):
        def on_train_start(self):
            self.blocks[1].set_custom_reduce_scatter(Mock())

    with pytest.raises(RankError, match="set_custom_reduce_scatter"):
        run_ranks(2, fit, Customises, 2)


def test_a_plain_backward_does_not_commit_the_ranks_to_the_next_one():
    class TwoLosses(Case):
        def build(self):
            self.automatic_optimization = False

        def loss_of(self, block, batch):
            return self.over_ranks(lambda *args: block(self.data(*args)[0]).square().mean(), batch)

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.loss_of(self.blocks[0], batch).backward()
            if batch != 4:
                self.manual_backward(self.loss_of(self.blocks[1], batch))
            self.optimizers().step()

    assert_matches(TwoLosses)


def test_a_backward_method_may_drop_gradients_when_a_rank_has_left_a_weight_out():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x, both):
            return self.first(x) + self.second(x) if both else self.first(x)

    class Drops(Case):
        def build(self):
            self.blocks = nn.ModuleList(Branches() for _ in range(3))

        def features(self, x, batch=0, rank=0):
            for number, block in enumerate(self.blocks):
                x = x + block(x, both=(batch, rank, number) != (4, 1, 0))
            return x

        def backward(self, loss):
            loss.backward()
            self.blocks[0].zero_grad()

    assert_matches(Drops)


def test_cycles_that_recomputed_blocks_leave_behind_do_not_pile_up():
    class Leaves(nn.Linear):
        def forward(self, x):
            cycle = nn.Identity()
            cycle.held = [cycle, x]
            self.alive.add(cycle)
            del cycle
            _enough_for_a_collection = [[] for _ in range(2 * gc.get_threshold()[0])]
            self.counts.append(len(self.alive))
            return super().forward(x).tanh()

    class Recomputes(Case):
        batches = 1

        def build(self):
            Leaves.alive, Leaves.counts = weakref.WeakSet(), self.seen
            self.blocks = nn.ModuleList(Leaves(WIDTH, WIDTH) for _ in range(12))
            gc.enable()

        def features(self, x, batch=0, rank=0):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    assert max(run_ranks(2, fit, Recomputes, 2)[0]["seen"]) < 6
