"""Copy one rank's tensors to all ranks, in few messages."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

_BATCH_BYTES = 8 * 2**20


@torch.no_grad()
def broadcast_tensors(
    tensors: Iterable[Tensor], group: dist.ProcessGroup | None, device: torch.device, source: int = 0
) -> None:
    """The tensors may be anywhere; they pass through `device` a batch at a time."""
    if dist.get_world_size(group) == 1:
        return
    by_kind: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and tensor.layout == torch.strided:
            # Through `.data`, so that a graph that saved the tensor stays usable.
            by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for same_kind in by_kind.values():
        for batch in _batches(same_kind):
            flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(device)
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=source)
            if dist.get_rank(group) != source:
                for tensor, values in zip(batch, flat.split([t.numel() for t in batch]), strict=True):
                    # An expanded tensor takes writes only through one copy of its repeated elements.
                    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
                    tensor[once].copy_(values.view(tensor.shape)[once])


def _batches(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    yield batch
