"""Models that compute on several streams, and synchronise them correctly."""

import pytest
import torch
from torch import nn

from tests.gpu.support import OFFLOADED, PLAIN, assert_match_one_process
from tests.support.training import WIDTH, Case, block

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")]

ONE_BUCKET = {f"{name} in one bucket": (PLAIN[name][0], {"bucket_cap_mb": 1}) for name in ("zero1", "zero2")}


def side_by_side(on_main, on_side, x, side, side_first):
    main = torch.cuda.current_stream()
    side.wait_stream(main)
    first = None if side_first else on_main(x)
    with torch.cuda.stream(side):
        other = on_side(x)
    first = on_main(x) if side_first else first
    main.wait_stream(side)
    x.record_stream(side)
    other.record_stream(main)
    return first + other


class Branch(Case):
    side_first, first_batch = True, 0

    def build(self):
        # Its gradients are large enough to be packed as they arrive.
        self.blocks.append(nn.Sequential(nn.Linear(WIDTH, 1500), nn.Tanh(), nn.Linear(1500, WIDTH)))

    def on_fit_start(self):
        self.side = torch.cuda.Stream()

    def features(self, x, batch=0, rank=0):
        x = x + self.blocks[0](x)
        if batch < self.first_batch:
            x = self.blocks[1](x) + self.blocks[3](x)
        else:
            x = side_by_side(self.blocks[1], self.blocks[3], x, self.side, self.side_first)
        return x + self.blocks[2](x)


class BranchThatStartsInMidRun(Branch):
    side_first, first_batch = False, 3


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = block(), block()

    def forward(self, x):
        return side_by_side(self.one, self.other, x, torch.cuda.Stream(), side_first=False)


class BranchesInsideBlocks(Case):
    batches = 4

    def build(self):
        self.blocks = nn.ModuleList(TwoWays() for _ in range(2))


@pytest.mark.parametrize("case", [Branch, BranchThatStartsInMidRun, BranchesInsideBlocks])
def test_a_branch_on_a_side_stream(case):
    assert_match_one_process(case, PLAIN | ONE_BUCKET)


def test_a_branch_with_accumulation_and_offload():
    offloaded = {name: OFFLOADED[name] for name in ("zero2 cpu", "zero3 cpu")}
    assert_match_one_process(Branch, PLAIN | offloaded, accumulate_grad_batches=2)


def test_a_whole_run_on_a_side_stream():
    class OffTheDefaultStream(Case):
        def setup(self, stage):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(stream)

    assert_match_one_process(OffTheDefaultStream, PLAIN | {"zero3 cpu": OFFLOADED["zero3 cpu"]})
