"""Make a nest of leaves whole on rank 0 alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint import boxes
from lightning_dp.checkpoint.survey import Entry, Survey, take_survey
from lightning_dp.checkpoint.teamwork import on_rank_zero
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.trees import Path, leaves, map_leaves


@torch.no_grad()
def gather(tree: Any, control: ControlPlane) -> Any:
    """Rank 0 gets copies on the CPU. The others keep their nest, with meta tensors for sharded leaves.

    All ranks must call it, after a meeting.
    """
    survey = take_survey(tree, control)
    wholes = on_rank_zero(control, "making room for the full state", lambda: _allocate(survey, tree))
    if wholes is None:
        for batch in _batches([values.numel() * values.element_size() for values in survey.mine]):
            control.exchange({0: [values.cpu() for values in survey.mine[batch]]}, [])
        return map_leaves(_placeholder, tree)
    for rank, supply in enumerate(survey.supplies):
        for batch in _batches([box.numel * entry.dtype.itemsize for entry, box in supply]):
            arrived = control.exchange({}, [rank])[rank] if rank else survey.mine[batch]
            for (entry, box), values in zip(supply[batch], arrived, strict=True):
                box.of(wholes[entry]).copy_(values)
    entries = survey.entries
    return map_leaves(
        lambda path, value: wholes[entries[path]] if path in entries else value, survey.skeleton
    )


def _allocate(survey: Survey, tree: Any) -> dict[Entry, Tensor]:
    own = dict(leaves(tree))
    wholes = {}
    for path, entry in survey.entries.items():
        if entry not in wholes:
            # Strides are kept where rank 0 knows them: an optimizer's kernels may round by them.
            leaf = own.get(path)
            if type(leaf) is Tensor:
                wholes[entry] = torch.empty_like(leaf, device="cpu")
            else:
                wholes[entry] = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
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
