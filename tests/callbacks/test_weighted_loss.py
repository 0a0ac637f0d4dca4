"""`WeightedLoss` against one stock process that trains on each step's batches put together."""

from tests.support.training import STRATEGIES
from tests.support.weighted import Masked, assert_match_joined_batches


def test_all_strategies_match_the_joined_batch():
    variants = {str(stage): (stage, {}) for stage in (*STRATEGIES, "ddp")}
    assert_match_joined_batches(Masked, variants, gradient_clip_val=0.5)
