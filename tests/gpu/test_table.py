"""A fifth of the compatibility table. `tests/engine/test_scenarios.py` with `--gpu simulated` runs it all."""

import pytest

from tests.support import hardware
from tests.support.scenarios import SCENARIOS
from tests.support.training import STRATEGIES, assert_all_match_one_process

compatibility = pytest.importorskip("tests.support.compatibility", reason="needs the `dev` extra")

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", SCENARIOS, ids=lambda case: case.__name__)
def test_scenario(case):
    accepting = [strategy for strategy in STRATEGIES if strategy not in compatibility.kind_of(case).refused]
    size = hardware.ranks(getattr(case, "world_sizes", (2,))[0])
    assert_all_match_one_process(case, [accepting[SCENARIOS.index(case) % len(accepting)]], size)
