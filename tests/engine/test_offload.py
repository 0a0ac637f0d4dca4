import errno
import gc
import os
from pathlib import Path

import pytest
import torch

from lightning_dp.engine.offload import SwapSpace, is_swapped, transfer
from lightning_dp.engine.zero3.units import local_shard_of
from tests.engine.test_equivalence import TwentySteps
from tests.engine.test_precision import Fused, with_fp16
from tests.support import scenarios
from tests.support.optimizers import NormalisedSGD, case_with
from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, assert_matches_one_process, assert_same, fit


def offloading(optimizer, parameters=None, folder="swap"):
    return {"offload_optimizer": optimizer, "offload_parameters": parameters, "offload_dir": folder}


@pytest.mark.parametrize(
    ("stage", "optimizer", "parameters"),
    [
        *((stage, where, None) for stage in (1, 2, 3) for where in ("cpu", "nvme")),
        *((3, None, "cpu"), (3, None, "nvme"), (3, "cpu", "cpu"), (3, "cpu", "nvme"), (3, "nvme", "nvme")),
    ],
)
def test_each_mode_matches_one_process(stage, optimizer, parameters):
    assert_matches_one_process(TwentySteps, stage, strategy=offloading(optimizer, parameters))


@pytest.mark.parametrize(
    "case",
    [
        scenarios.UnfrozenWithANewGroup,
        scenarios.TinyAndOddParameters,
        scenarios.ChannelsLast,
        scenarios.GradientsChangedInHooks,
        scenarios.WeightsChangedBetweenSteps,
        scenarios.ForwardWritesItsWeights,
        scenarios.OneRankReadsWeightsAndThenAllChangeThem,
        scenarios.Adversarial,
        case_with(NormalisedSGD),
        case_with(torch.optim.Adafactor),
    ],
    ids=lambda case: case.__name__,
)
def test_scenarios_on_disk(case):
    assert_matches_one_process(case, 3, world_size=3, strategy=offloading("nvme", "nvme"))


@pytest.mark.quick
@pytest.mark.parametrize(("case", "trainer"), [(Fused, {"precision": "bf16-true"}), (with_fp16(Fused), {})])
def test_offload_changes_no_bit_in_low_precision(case, trainer):
    expected = run_ranks(2, fit, case, 2, 3, trainer=trainer)[0]
    assert_same(run_ranks(2, fit, case, 2, 3, offloading("nvme", "nvme"), trainer), expected, tolerance=0)


def test_state_is_on_disk_in_files_that_have_no_name(tmp_path, monkeypatch):
    class Checking(Case):
        def on_train_end(self):
            states = self.trainer.optimizers[0].state.values()
            assert states and all(is_swapped(s["exp_avg"]) and is_swapped(s["exp_avg_sq"]) for s in states)
            pieces = [local_shard_of(layer[0].weight) for layer in self.blocks]
            assert all(is_swapped(piece.values) for piece in pieces if piece.elements)
            assert all(is_swapped(b.gradients.shard) for b in self.trainer.strategy._engine.store.buckets)
            assert os.listdir(tmp_path / "job") == []

    monkeypatch.setenv("SCRATCH", str(tmp_path))
    run_ranks(2, fit, Checking, 2, 3, offloading("nvme", "nvme", "${SCRATCH}/job"))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="looks at open files through /proc")
def test_a_swap_file_goes_with_its_last_tensor(tmp_path):
    def open_files():
        return [fd for fd in Path("/proc/self/fd").iterdir() if str(tmp_path) in os.path.realpath(fd)]

    space = SwapSpace(tmp_path)
    tensor = space.allocate(1000, torch.bfloat16)
    transfer(tensor, values := torch.randn(1000).bfloat16())
    space.start_new_file()
    transfer(back := torch.empty(10, dtype=torch.bfloat16), tensor[5:15])
    assert torch.equal(back, values[5:15]) and torch.equal(tensor, values) and open_files()
    del tensor
    gc.collect()
    assert not open_files()


def test_an_unusable_folder_is_named_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(
        RankError, match=r"Cannot use swap files in `offload_dir` '.*file/swap': Not a directory"
    ):
        run_ranks(2, fit, Case, 2, 2, offloading("nvme", folder=tmp_path / "file/swap"))
    with pytest.raises(RankError, match=r"names \$NO_SUCH_VARIABLE, which is not set"):
        run_ranks(2, fit, Case, 2, 2, offloading("nvme", folder="$NO_SUCH_VARIABLE/swap"))


def test_a_disk_that_fills_up_on_one_rank_ends_the_run_with_its_name(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class Filling(Case):
        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 1:
                monkeypatch.setattr(os, "posix_fallocate", no_space, raising=False)

    with pytest.raises(RankError, match=r"`offload_dir` '.*swap': No space left on device"):
        run_ranks(2, fit, Filling, 2, 2, offloading("nvme"), deadline=30)
