"""Frozen quantised weights on a GPU, also with offload."""

import pytest

from tests.gpu.support import OFFLOADED, PLAIN, TOLERANCE
from tests.quantised.cases import QLoRA, assert_match
from tests.support import hardware

pytestmark = pytest.mark.gpu


class FewKinds(QLoRA):
    batches = 2
    kinds = ("nf4", "bnb fp4", "bnb int8")

    def build(self):
        del self.blocks, self.head

    def configure_model(self):
        super().build()


def test_quantised_weights_train_on_the_device_and_offloaded():
    variants = {name: (PLAIN | OFFLOADED)[name] for name in ("ddp", "zero3", "zero3 nvme", "fsdp2 cpu")}
    assert_match(FewKinds, variants, hardware.ranks(2), TOLERANCE)
