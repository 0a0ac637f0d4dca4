import pytest

from tests.support.scenarios import SCENARIOS
from tests.support.training import STAGES, assert_matches_one_process


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("case", SCENARIOS, ids=lambda case: case.__name__)
def test_scenario(case, stage):
    assert_matches_one_process(case, stage, world_size=2 + (stage + SCENARIOS.index(case)) % 2)
