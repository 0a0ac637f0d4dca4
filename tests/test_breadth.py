"""Layer types, autograd, optimizers, callbacks and Hugging Face models, against one process."""

import pytest

from tests.support import cases_breadth_autograd as autograd
from tests.support import cases_breadth_callbacks as callbacks
from tests.support import cases_breadth_hugging_face as hugging_face
from tests.support import cases_breadth_layers as layers
from tests.support.ranks import run_ranks
from tests.support.training import STAGES, assert_same, fit, one_process

CASES = [*layers.CASES, *autograd.CASES, *callbacks.CASES, *hugging_face.CASES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_every_stage_matches_one_process(case):
    expected = one_process(case, 2)
    results = run_ranks(2, lambda: [fit(case, 2, stage) for stage in STAGES])
    for stage, ranks in zip(STAGES, zip(*results, strict=True), strict=True):
        try:
            assert_same(ranks, expected)
        except AssertionError as error:
            raise AssertionError(f"stage {stage}: {error}") from None
