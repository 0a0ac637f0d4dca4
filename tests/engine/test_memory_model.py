"""The engine's lasting allocations on simulated ranks, against the formulas of the ZeRO paper."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.transport import NativeTransport, Traffic
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.engine import Engine
from lightning_dp.engine.offload import OffloadTargets
from lightning_dp.engine.zero3.units import Unsharder
from lightning_dp.model.policies import find_blocks
from tests.support.ranks import run_ranks

META = torch.device("meta")


class Unanimous(ControlPlane):
    """Every other rank says what this one says."""

    def _shift(self, values, distance):
        return values

    def share(self, message, source=0):
        return message


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(6 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)))


def storage_bytes(tensors):
    return sum({t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}.values())


def simulate(stage, world_size):
    """Step a 7B model in bf16 with Adam, as one rank of many, and add up every tensor that is left."""
    dist.init_process_group("fake", store=FakeStore(), rank=world_size // 3, world_size=world_size)
    with META:
        model = nn.Sequential(*(Layer(4096) for _ in range(35))).bfloat16()
    count = sum(param.numel() for param in model.parameters())
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    config = EngineConfig(stage=stage, overlap=False)
    transport = NativeTransport(dist.group.WORLD, META, Traffic())
    unsharder = Unsharder(Unanimous(dist.group.WORLD), transport, read_shard, prefetch=True)
    engine = Engine(
        model,
        [optimizer],
        config,
        unsharder.control,
        transport,
        read_shard=read_shard,
        offload=OffloadTargets.of(config, META),
        unsharder=unsharder if stage == 3 else None,
        find_blocks=lambda root: find_blocks(root, None),
    )
    engine.refresh()
    with engine.backward():
        model(torch.empty(1, 4096, dtype=torch.bfloat16, device=META)).sum().backward()
    optimizer.step()

    buckets = engine.store.buckets
    in_flight = list(buckets[0].gradients._staging.idle) if stage >= 2 else []
    in_flight.append(engine._managed._by_id[id(optimizer)]._binder._upcast_buffer)
    gc.collect()
    alive = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter) and t.is_meta]
    return {
        "parameters": count,
        "lasting": storage_bytes(alive) - storage_bytes(in_flight),
        "in flight": storage_bytes(in_flight),
        "weights": storage_bytes(b.weights.shard for b in buckets),
        "masters": storage_bytes(b.weights.master for b in buckets),
        "moments": storage_bytes(
            s[key] for s in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
        ),
    }


@pytest.mark.parametrize("world_size", [8, 64, 1024])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bytes_a_parameter(stage, world_size):
    (held,) = run_ranks(None, simulate, stage, world_size)
    formula = {1: 4 + 12 / world_size, 2: 2 + 14 / world_size, 3: 16 / world_size}[stage]
    assert held["lasting"] / held["parameters"] == pytest.approx(formula, rel=0.005)
    assert held["in flight"] <= 5 * 2 * 12 * 4096**2  # a few layers, however many there are
    if (stage, world_size) == (3, 8):
        figures = [held[part] / 1e9 for part in ("weights", "moments", "masters")]
        assert figures == pytest.approx([1.75, 7, 3.5], rel=0.01)
