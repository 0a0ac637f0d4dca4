"""Shards as boxes: gathered, stored and read back in other shapes."""

import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from lightning_dp.checkpoint import boxes
from lightning_dp.checkpoint.boxes import read_box, read_shard
from lightning_dp.checkpoint.folder_writer import FolderWriter
from lightning_dp.checkpoint.gathering import gather
from lightning_dp.checkpoint.opening import open_checkpoint
from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.layout import Geometry
from tests.support.ranks import run_ranks


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_piece_is_a_run_of_the_flattened_tensor(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    whole = torch.arange(torch.Size(shape).numel()).view(shape).permute(order)
    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    geometry, elements = Geometry.of(whole), range(start, stop)
    expected = geometry.view(geometry.flatten(whole), start, elements)
    assert torch.equal(read_shard(whole.contiguous(), geometry, elements), expected)


def test_dtensors_of_any_placement_are_gathered_and_stored(tmp_path):
    whole = torch.arange(77.0).view(11, 7)
    layouts = [
        [Shard(0), Shard(1)],
        [Replicate(), Shard(0)],
        [Shard(0), Shard(0)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [_StridedShard(0, split_factor=2), Replicate()],
    ]

    def save():
        boxes.PART_BYTES = 20
        mesh, control = init_device_mesh("cpu", (2, 2)), ControlPlane(dist.group.WORLD)
        state = {
            str(layout): distribute_tensor(whole, mesh, layout, src_data_rank=None) for layout in layouts
        }
        large = {"state_dict": state, "lightning_dp": {}}
        FolderWriter(large, {"lightning_dp": {}}, str(tmp_path), control, snapshot=False).write(control)
        gathered = gather(state, control)
        assert all(torch.equal(x, whole) if control.rank == 0 else x.is_meta for x in gathered.values())

    run_ranks(4, save)
    stored = open_checkpoint(str(tmp_path), True)["state_dict"]
    assert len(stored) == len(layouts)
    for value in stored.values():
        assert torch.equal(read_box(value, (2, 3), (8, 2)), whole[2:10, 3:5])
        assert torch.equal(read_shard(value, Geometry.of(whole), range(5, 60)), whole.flatten()[5:60])
        assert torch.equal(value.T, whole.T) and value.tolist() == whole.tolist()
