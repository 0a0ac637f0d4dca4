"""A resume in mid-epoch at another world size, where one rank has no batch in the last step."""

import pytest

from tests.gpu.support import OFFLOADED, PLAIN, on_each
from tests.loop.test_position import assert_goes_on, fit, loader
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy

pytestmark = pytest.mark.gpu


def test_two_ranks_go_on_with_the_samples_that_one_has_left(tmp_path):
    path = tmp_path / "saved.ckpt"
    run_ranks(1, fit, loader(7), 2, save={4: path})

    def resume(stage, settings):
        return fit(loader(), make_strategy(stage, **settings), path)

    for name, results in on_each(2, PLAIN | {"offloaded": OFFLOADED["zero3 cpu"]}, resume).items():
        assert_goes_on(results[0], 28, name)
