"""`stage="auto"` on a GPU that reports little free memory."""

import gc
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback

from lightning_dp.model import free_memory
from tests import simulated_gpu
from tests.gpu.support import TOLERANCE
from tests.strategies.test_auto_stage import (
    ROOM,
    Deep,
    Late,
    P,
    QuantisedBase,
    outcome,
    quantised_in_one_process,
    trained_outcome,
)
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, make_strategy, make_trainer, one_process

pytestmark = pytest.mark.gpu


def on_two_ranks(function):
    if hardware.ranks(2) < 2:
        pytest.skip("The amounts of memory are for two ranks.")
    return run_ranks(2, function, deadline=200)


class Peak(Callback):
    """Set-up is left out, since its scratch space, of a few MB for any model, dwarfs this one."""

    def on_train_start(self, *_):
        torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, *_):
        self.bytes = torch.cuda.max_memory_allocated()


def fit_in(room, case, **settings):
    """Train with `room` bytes for the model, and as many for the rest. Return the choice and the model."""
    sharing = -(-2 // hardware.gpu_count())
    strategy = make_strategy(
        "auto", activation_share=0.5, persistence_threshold=16, bucket_cap_mb=1 / 64, **settings
    )
    gc.collect()
    before = torch.cuda.memory_allocated()

    def free_and_total(_):
        return int(2 * room - torch.cuda.memory_reserved() + before) * sharing, 2**40

    with mock.patch.object(torch.cuda, "mem_get_info", free_and_total):
        make_trainer(strategy, callbacks=[peak := Peak()]).fit(model := case(2))
    simulated_gpu.finish()
    model.peak = peak.bytes - before
    config = strategy._config
    return (strategy.stage, config.offload_optimizer, config.offload_parameters), model


def test_it_takes_each_stage_and_then_offload():
    choices = {
        **{room: (stage, None, None) for stage, room in ROOM.items()},
        6 * P: (2, "cpu", None),
        4 * P: (3, "cpu", None),
        2 * P: (3, "cpu", "cpu"),
    }

    def ranks():
        results = []
        for room, expected in choices.items():
            choice, model = fit_in(room, Late if room < ROOM[2] else Deep)
            assert choice == expected and model.peak <= 2 * room
            results.append(outcome(model))
        with pytest.raises(RuntimeError, match=r"nothing fits.*leave out `offload_optimizer`"):
            fit_in(4 * P, Deep, offload_optimizer=False)
        with (
            mock.patch.object(free_memory, "available_bytes", lambda: 4 * P),
            pytest.raises(RuntimeError, match=r"nothing fits.*on the host.*The host has"),
        ):
            fit_in(4 * P, Late)
        return results

    expected = one_process(Deep, 2)
    for results in zip(*on_two_ranks(ranks), strict=True):
        assert_same(results, expected, TOLERANCE)


def test_quantised_weights_move_to_where_the_choice_puts_them():
    def ranks():
        choice, model = fit_in(0.4 * QuantisedBase.SIZE, QuantisedBase)
        assert choice == (3, "cpu", "cpu")
        return trained_outcome(model)

    assert_same(on_two_ranks(ranks), run_ranks(None, quantised_in_one_process)[0], TOLERANCE)
