"""Make a nest of leaves whole on rank 0 alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint import boxes
from lightning_dp.checkpoint.boxes import Box
from lightning_dp.checkpoint.survey import Survey, take_survey
from lightning_dp.checkpoint.teamwork import on_rank_zero
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routes import stream_to_rank_zero
from lightning_dp.comm.trees import Path, leaves, map_leaves


@torch.no_grad()
def gather(tree: Any, control: ControlPlane) -> Any:
    """Rank 0 gets copies on the CPU. The others keep their nest, with meta tensors for sharded leaves.

    All ranks must call it, after a meeting.
    """
    survey = take_survey(tree, control)
    wholes = on_rank_zero(control, "making room for the full state", lambda: _allocate(survey, tree))
    batches = (survey.mine[batch] for batch in _batches([part.values.nbytes for part in survey.mine]))
    for batch in stream_to_rank_zero(control, batches):
        assert wholes is not None
        for number, box, values in batch:
            Box(*box).of(wholes[number]).copy_(values)
    if wholes is None:
        return map_leaves(_placeholder, tree)
    entries = survey.entries
    return map_leaves(
        lambda path, value: wholes[entries[path].number] if path in entries else value, survey.skeleton
    )


def _allocate(survey: Survey, tree: Any) -> dict[int, Tensor]:
    own = dict(leaves(tree))
    wholes = {}
    for path, (number, shape, dtype) in survey.entries.items():
        if number not in wholes:
            # Strides are kept where rank 0 knows them: an optimizer's kernels may round by them.
            leaf = own.get(path)
            if type(leaf) is Tensor:
                wholes[number] = torch.empty_like(leaf, device="cpu")
            else:
                wholes[number] = torch.empty(shape, dtype=dtype, device="cpu")
    return wholes


def _placeholder(_: Path, leaf: Any) -> Any:
    if not boxes.is_sharded(leaf):
        return leaf
    return torch.empty(boxes.shape_of(leaf), dtype=boxes.dtype_of(leaf), device="meta")


def _batches(sizes: list[int]) -> Iterator[slice]:
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= boxes.PART_BYTES or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0
