"""What a steady step costs: how often the host waits, how many kernels it launches, and what it copies."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch import nn

from lightning_dp import GradientNoiseScale, LRScaling, ScalingEfficiency
from lightning_dp.compression import PowerSGD, TopK
from tests.engine.test_precision import Fused
from tests.gpu.support import OFFLOADED, PLAIN, on_each, with_loss_scale
from tests.support import diloco
from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Case, make_strategy, make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


class Meter(Callback):
    """Counts in the last step but one, by source line, and also in its forward and backward alone."""

    def __init__(self):
        self.marks = {}

    def mark(self, trainer, name):
        from tests.simulated_gpu import copies, nccl
        from tests.simulated_gpu.timeline import timeline

        counters = {"syncs": timeline.host_syncs, "launches": timeline.launches}
        counters |= {"copies": copies.bytes_copied, "collectives": nccl.collectives}
        self.marks[trainer.global_step, name] = {kind: counter.copy() for kind, counter in counters.items()}

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, "start") not in self.marks:
            self.mark(trainer, "start")

    def on_after_backward(self, trainer, *_):
        self.mark(trainer, "backward")

    def between(self, first, last):
        return {kind: counter - self.marks[first][kind] for kind, counter in self.marks[last].items()}

    def result(self):
        start = max(step for step, _ in self.marks) - 1
        whole = self.between((start, "start"), (start + 1, "start"))
        return whole | {"passes": self.between((start, "start"), (start, "backward"))}


class Resident(Case):
    """Its data are made on the device, so every sync and copy is the strategy's."""

    def data(self, batch, rank):
        return [torch.randn(4, size, device=self.device, dtype=self.dtype) for size in (WIDTH, 3)]

    def training_step(self, batch):
        loss = self.loss(batch, self.global_rank)
        self.log("loss", loss.detach(), sync_dist=True, batch_size=4)
        return loss


class Tied(Resident):
    def features(self, x, batch=0, rank=0):
        weight = self.blocks[0][0].weight
        return super().features(nn.functional.linear(x, weight) @ weight) + (x @ weight.T)[:, :WIDTH]


class ResidentFused(Resident, Fused):
    pass


def measure(case, variants, callbacks=list, **trainer):
    def run(stage, settings):
        meter = Meter()
        options = case.trainer_settings() | trainer | {"callbacks": [meter, *callbacks()]}
        make_trainer(make_strategy(stage, **settings), **options).fit(case(2))
        return meter.result()

    return {name: results[0] for name, results in on_each(2, variants, run).items()}


@pytest.mark.parametrize(
    ("case", "trainer"),
    [
        (Resident, {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "max_epochs": 1}),
        (Tied, {"precision": "bf16-true"}),
        (with_loss_scale(ResidentFused), {}),
    ],
    ids=["accumulated and clipped", "tied in bf16", "fused fp16"],
)
def test_the_host_never_waits(case, trainer):
    longer = type("Longer", (case,), {"batches": 6 * trainer.get("accumulate_grad_batches", 1)})
    assert {name: cost["syncs"] for name, cost in measure(longer, PLAIN, **trainer).items()} == {
        name: {} for name in PLAIN
    }


def test_the_host_never_waits_with_codecs():
    codecs = ("bf16", "fp8", "int4", "topk", TopK(0.25, True, 0.6), PowerSGD(2), PowerSGD(2, "int8"))
    variants = {str(codec): (0, {"compression": codec}) for codec in codecs}
    variants["zero3"] = (3, {"compression": "int8", "weight_compression": "int8"})
    assert not any(cost["syncs"] for cost in measure(Resident, variants).values())


def test_the_host_never_waits_with_the_callbacks():
    def callbacks():
        scaling = LRScaling(8, batch_size=4)
        return [scaling, ScalingEfficiency(warmup_steps=1, batch_size=4), GradientNoiseScale(batch_size=4)]

    costs = measure(Resident, PLAIN, callbacks)
    assert {name: cost["syncs"] for name, cost in costs.items()} == {name: {} for name in PLAIN}


def test_the_host_never_waits_between_dilocos_rounds():
    class Unlogged(Resident):  # a synchronised log would meet the other replicas through host memory
        def training_step(self, batch):
            return self.loss(batch, self.global_rank)

    def run():
        make_trainer(diloco.make_diloco(sync_every=50), callbacks=[meter := Meter()]).fit(Unlogged(2))
        return meter.result()

    assert run_ranks(2, run)[0]["syncs"] == {}


def test_unfused_fp16_waits_once_for_the_overflow_flag():
    costs = measure(with_loss_scale(Resident), PLAIN)
    assert {cost["syncs"].total() for cost in costs.values()} == {1}


def test_offload_blocks_no_forward_or_backward_and_copies_on_side_streams():
    variants = {name: variant for name, variant in OFFLOADED.items() if name.startswith("zero")}
    longer = type("Longer", (Resident,), {"batches": 12})
    for name, cost in measure(longer, variants, accumulate_grad_batches=2).items():
        assert not cost["passes"]["syncs"], name
        assert all(stream != 0 for _, stream in cost["copies"]), name
        assert cost["copies"], name


def test_offloaded_weights_that_have_not_changed_are_not_written_back():
    (cost,) = measure(Resident, {"weights only": OFFLOADED["zero3 weights only"]}).values()
    downloaded = sum(size for (way, _), size in cost["passes"]["copies"].items() if way == "download")
    assert 0 < downloaded <= 4  # a flag for each block, and the head


def wide(width):
    class Wide(Tied):
        batches = 5

        def build(self):
            self.blocks.extend(
                nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)) for _ in range(2)
            )

    return Wide


def test_launches_follow_the_buckets_and_not_the_bytes():
    variants = {name: (s, {} if s == "fsdp2" else {"bucket_cap_mb": 64}) for name, (s, _) in PLAIN.items()}
    variants["int8"] = (2, {"bucket_cap_mb": 64, "compression": "int8"})
    small, large = (measure(wide(width), variants, precision="bf16-true") for width in (2**14, 2**17))
    for name in variants:
        assert small[name]["launches"] == large[name]["launches"], name


def test_each_block_takes_one_collective_each_way_and_none_averages():
    for name, cost in measure(Resident, PLAIN).items():
        by_kind = Counter()
        for (group, kind), count in cost["collectives"].items():
            by_kind[kind] += count * group.endswith("data")
        assert not any("AVG" in kind or "PREMUL" in kind for kind in +by_kind), name
        if name == "zero3":  # three blocks and the head; backward begins with the last two still gathered
            assert by_kind["reduce_scatter_base SUM"] == 4 + 1  # with the small tensors' bucket
            assert by_kind["allgather_base"] <= 2 * 4


def test_whole_tensor_optimizers_take_one_collective_a_bucket():
    class Factored(Resident):
        def optimizer(self, params):
            return torch.optim.Adafactor(params)

    def run():
        strategy = make_strategy(2, bucket_cap_mb=1)
        make_trainer(strategy, callbacks=[meter := Meter()]).fit(Factored(dist.get_world_size()))
        return {
            kind: n for (group, kind), n in meter.result()["collectives"].items() if group.endswith("data")
        }

    assert run_ranks(3, run)[0] == {"reduce_scatter_base SUM": 1, "allgather_base": 1}
