"""`from_pretrained` in `configure_model`, which then loads onto the GPU."""

import pytest
import torch

from tests.gpu.support import OFFLOADED, PLAIN, TOLERANCE, on_each
from tests.model.test_pretrained import Resized, WithLoRA, save_tiny_llama
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer, weights_of

pytestmark = pytest.mark.gpu
pytest.importorskip("bitsandbytes")  # peft imports it late, and by then the simulator would be in its way


@pytest.mark.parametrize("case", [Resized, WithLoRA])
def test_it_is_sharded_as_it_loads_and_trains_as_in_one_process(case, tmp_path):
    save_tiny_llama(tmp_path)

    def fit(stage, settings):
        model = case(tmp_path)
        make_trainer("auto" if stage is None else make_strategy(stage, **settings)).fit(model)
        assert stage is None or model.whole_share < 0.15
        return weights_of(model)

    (expected,) = run_ranks(None, fit, None, {})
    variants = {name: (PLAIN | OFFLOADED)[name] for name in ("zero3", "zero3 cpu", "fsdp2", "fsdp2 cpu")}
    for results in on_each(hardware.ranks(2), variants, fit).values():
        torch.testing.assert_close(results, [expected] * len(results), rtol=0, atol=TOLERANCE)
