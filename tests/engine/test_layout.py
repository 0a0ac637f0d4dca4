import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.layout import ALIGNMENT_BYTES, BucketKey, Split, TensorSpec, plan_buckets

bucket_keys = st.builds(BucketKey, st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from(Split))
models = st.lists(st.tuples(st.integers(1, 5000), bucket_keys), min_size=1, max_size=30)


@pytest.mark.quick
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(models, st.sampled_from([1, 2, 3, 7, 64]), st.integers(1, 40_000))
def test_every_element_has_one_place_and_one_owner(model, world_size, cap):
    specs = [TensorSpec(index, numel, bucket_key) for index, (numel, bucket_key) in enumerate(model)]
    plans = plan_buckets(specs, world_size, cap)

    assert sorted(tensor.index for plan in plans for tensor in plan.tensors) == list(range(len(specs)))
    completions = [max(tensor.index for tensor in plan.tensors) for plan in plans]
    assert completions == sorted(completions)
    for plan in plans:
        itemsize = plan.bucket_key.dtype.itemsize
        assert len(plan.tensors) == 1 or sum(t.numel for t in plan.tensors) * itemsize <= cap
        assert all(start * itemsize % ALIGNMENT_BYTES == 0 for start in (*plan.offsets, *plan.bounds))
        for position, (tensor, limit) in enumerate(
            zip(plan.tensors, [*plan.offsets[1:], plan.numel], strict=True)
        ):
            assert plan.offsets[position] + tensor.numel <= limit
            if not plan.sharded:
                assert plan.holders(position) is None
                continue
            pieces = {
                rank: piece for rank in range(world_size) if (piece := plan.local_range(position, rank))
            }
            assert dict(plan.holders(position)) == pieces
            assert [element for piece in pieces.values() for element in piece] == list(range(tensor.numel))
            assert plan.bucket_key.split is Split.EVEN or len(pieces) == 1


def test_whole_tensors_are_balanced_over_the_ranks():
    bucket_key = BucketKey(torch.float32, Split.WHOLE_TENSORS)
    sizes = [4096, 1024, 3072, 4096] * 12
    plans = plan_buckets([TensorSpec(i, size, bucket_key) for i, size in enumerate(sizes)], 8, 50_000)
    loads = [sum(len(plan.shard_range(rank)) for plan in plans) for rank in range(8)]
    assert max(loads) - min(loads) <= min(sizes)


def test_whole_tensors_are_balanced_across_the_blocks_of_stage_3():
    bucket_keys = [BucketKey(torch.float32, Split.WHOLE_TENSORS, unit=unit) for unit in range(16)]
    sizes = [(size, bucket_key) for bucket_key in bucket_keys for size in (4096, 1024)]
    plans = plan_buckets([TensorSpec(index, *size) for index, size in enumerate(sizes)], 8, 50_000)
    assert {sum(len(plan.shard_range(rank)) for plan in plans) for rank in range(8)} == {2 * (4096 + 1024)}


@pytest.mark.parametrize(
    ("stage", "device", "model_mib", "cap_mib"),
    [(2, "cpu", 96, 12), (2, "cpu", 8, 4), (2, "cpu", 800, 25), (2, "cuda", 96, 25), (1, "cpu", 96, 25)],
)
def test_only_stage_2_on_the_cpu_gives_a_small_model_smaller_buckets(stage, device, model_mib, cap_mib):
    tensors = [TensorSpec(index, 2**18, BucketKey(torch.float32, Split.EVEN)) for index in range(model_mib)]
    assert EngineConfig(stage).cap_for(tensors, torch.device(device)) == cap_mib * 2**20
