"""The ranks of a pipeline, and those of a stage. A stage's ranks are consecutive."""

from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.groups import Groups, device_timeout
from lightning_dp.comm.messages import broadcast_tensors, dotted, dtype_name, is_plain, map_leaves
from lightning_dp.comm.topology import open_group
from lightning_dp.engine.interop.absent import CannotSplitError


class PipelineGroups(NamedTuple):
    """The process groups that one rank is in."""

    stage: Groups
    """The data- and tensor-parallel ranks that have the same stages."""
    pipeline: Groups
    """One rank of each stage. They read the same batches."""
    alone: dist.ProcessGroup
    """This rank only. It stands for the stage while the model is built, before there are stages."""


@lru_cache(maxsize=1)
def open_pipeline_groups(world: dist.ProcessGroup, ranks: int, timeout: timedelta | None) -> PipelineGroups:
    width, on_device = world.size() // ranks, device_timeout(timeout, dist.get_backend(world))
    stage = range(world.rank() // width * width, (world.rank() // width + 1) * width)
    pipeline = range(world.rank() % width, world.size(), width)
    activations = open_group("activations", on_device, None, pipeline)
    return PipelineGroups(
        Groups(
            open_group("stage_control", timeout, ranks=stage),
            open_group("stage_data", on_device, None, stage),
            open_group("stage", on_device, None, stage),
        ),
        Groups(open_group("pipeline_control", timeout, ranks=pipeline), activations, activations),
        open_group("alone", timeout, ranks=[world.rank()]),
    )


def run_transfers(transfers: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(transfers) if transfers else ():
        work.wait()


def share_results(results: Any, pipeline: ControlPlane, source: int, device: torch.device) -> Any:
    """Broadcast plain data and tensors along a pipeline. The host does not wait for a device's tensors."""
    on_device: dict[tuple[Any, ...], Tensor] = {}

    def without_device_tensors(path: tuple[Any, ...], leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) or is_plain(leaf)):
            raise CannotSplitError(
                f"The last pipeline stage cannot send '{dotted(path)}', a {type(leaf).__name__}, to the "
                "others. Use tensors, numbers, strings, lists and dicts."
            )
        if isinstance(leaf, Tensor) and not leaf.is_cpu:
            on_device[path], forms[path] = leaf, (dtype_name(leaf.dtype), list(leaf.shape))
            return None
        return leaf

    def with_room_for_them(path: tuple[Any, ...], leaf: Any) -> Any:
        if path in forms:
            dtype, shape = forms[path]
            leaf = on_device[path] = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        return leaf

    forms: dict[tuple[Any, ...], tuple[str, list[int]]] = {}
    if pipeline.rank == source:
        pipeline.share((map_leaves(without_device_tensors, results), forms), source)
    else:
        skeleton, forms = pipeline.share(None, source)
        results = map_leaves(with_room_for_them, skeleton)
    broadcast_tensors(on_device.values(), pipeline.device_group, device, source)
    return results
