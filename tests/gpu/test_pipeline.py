"""Pipelines on GPUs, where activations travel over NCCL."""

import pytest

from tests.gpu.support import TOLERANCE, with_loss_scale
from tests.pipeline.support import PLAN, SCHEDULES, Tied, assert_match_one_process
from tests.support import hardware

pytestmark = pytest.mark.gpu


def require(ranks):
    if hardware.ranks(ranks) < ranks:
        pytest.skip(f"needs {ranks} GPUs")


def test_every_schedule():
    require(2)
    runs = {name: (Tied, {"schedule": name}, {}) for name in SCHEDULES}
    runs["fp16"] = (with_loss_scale(Tied), {}, {})
    assert_match_one_process(runs, tolerance=TOLERANCE)


def test_two_by_two_by_two():
    require(8)
    settings = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}
    assert_match_one_process({"1f1b": (Tied, settings, {})}, 8, 2, TOLERANCE)
