"""What a steady step of FSDP2Strategy leaves out, and that it still notices when a step is different."""

import gc

import pytest
from torch import nn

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


def test_more_blocks_bring_no_more_negotiations_and_backward_runs_no_garbage_collection():
    def steady_step(blocks):
        class Deep(Case):
            batches = 5

            def build(self):
                self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(blocks))

            def features(self, x, batch=0, rank=0):
                for block in self.blocks:
                    x = x + block(x)
                x.register_hook(lambda _: setattr(self, "collects_in_backward", gc.isenabled()))
                return x

            def on_train_batch_end(self, *_):
                assert gc.isenabled() and not self.collects_in_backward
                self.seen.append(self.trainer.strategy._control.negotiations)

        gc.enable()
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


def test_a_divide_factor_is_refused():
    class Divides(Case):
        def on_train_start(self):
            self.blocks[0].set_gradient_divide_factor(1.0)

    with pytest.raises(RankError, match="set_gradient_divide_factor"):
        run_ranks(2, fit, Divides, 2)
