"""`stage="auto"` on a GPU that reports little free memory."""

from unittest import mock

import pytest
import torch

from lightning_dp.model import free_memory
from tests import simulated_gpu
from tests.gpu.support import TOLERANCE
from tests.strategies.test_auto_stage import ROOM, Deep, Late, P, outcome
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, make_strategy, make_trainer, one_process

pytestmark = pytest.mark.gpu


def fit_in(room, case, **settings):
    """Train on a device of which `room` bytes are free. Return the choice, the peak and the weights."""
    sharing = -(-2 // hardware.gpu_count())
    strategy = make_strategy(
        "auto", activation_share=0.5, persistence_threshold=16, bucket_cap_mb=1 / 64, **settings
    )
    before = torch.cuda.memory_allocated()

    def free_and_total(_):
        return int(2 * room - torch.cuda.memory_reserved() + before) * sharing, 2**40

    with mock.patch.object(torch.cuda, "mem_get_info", free_and_total):
        make_trainer(strategy).fit(model := case(2))
    simulated_gpu.finish()
    config = strategy._config
    return (strategy.stage, config.offload_optimizer, config.offload_parameters), outcome(model)


def test_it_takes_each_stage_and_then_offload():
    if hardware.ranks(2) < 2:
        pytest.skip("The amounts of memory are for two ranks.")
    choices = {
        **{room: (stage, None, None) for stage, room in ROOM.items()},
        6 * P: (2, "cpu", None),
        4 * P: (3, "cpu", None),
        1.5 * P: (3, "cpu", "cpu"),
    }

    def ranks():
        results = []
        for room, expected in choices.items():
            choice, result = fit_in(room, Late if room < ROOM[2] else Deep)
            assert choice == expected
            results.append(result)
        with pytest.raises(RuntimeError, match=r"nothing fits.*leave out `offload_optimizer`"):
            fit_in(4 * P, Deep, offload_optimizer=False)
        with (
            mock.patch.object(free_memory, "available_bytes", lambda: 4 * P),
            pytest.raises(RuntimeError, match=r"nothing fits.*on the host.*The host has"),
        ):
            fit_in(4 * P, Late)
        return results

    expected = one_process(Deep, 2)
    for results in zip(*run_ranks(2, ranks, deadline=200), strict=True):
        assert_same(results, expected, TOLERANCE)
