"""The correctness suite over NCCL, on as many GPUs as there are, up to three: `pytest -m gpu`."""

import pytest
import torch

from tests.support.compatibility import kind_of
from tests.support.ranks import run_ranks
from tests.support.scenarios import SCENARIOS
from tests.support.training import STAGES, STRATEGIES, assert_same, fit, one_process
from tests.test_equivalence import TwentySteps
from tests.test_offload import offloading

pytestmark = pytest.mark.gpu


def assert_matches_on_gpus(case, stage, transport="auto", offload=None, tolerance=1e-4, **trainer):
    world_size = min(torch.cuda.device_count(), 3)
    trainer["accelerator"] = "cuda"
    results = run_ranks(
        world_size,
        fit,
        case,
        world_size,
        stage,
        {"transport": transport, **(offload or {})},
        trainer,
        backend="nccl",
    )
    assert_same(results, one_process(case, world_size, trainer=trainer), tolerance)


@pytest.mark.parametrize("transport", ["native", "p2p"])
@pytest.mark.parametrize("stage", STAGES)
def test_transports(stage, transport):
    assert_matches_on_gpus(TwentySteps, stage, transport)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("stage", STAGES)
def test_precisions(stage, precision):
    assert_matches_on_gpus(TwentySteps, stage, tolerance=0.03, precision=precision)


@pytest.mark.parametrize("where", ["cpu", "nvme"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_offload(stage, where):
    assert_matches_on_gpus(TwentySteps, stage, offload=offloading(where, where if stage == 3 else None))


@pytest.mark.parametrize("case", SCENARIOS, ids=lambda case: case.__name__)
def test_scenario(case):
    for strategy in STRATEGIES:
        if strategy not in kind_of(case).refused:
            assert_matches_on_gpus(case, strategy)
