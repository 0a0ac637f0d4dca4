"""The backend's own collectives."""

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.compat import all_gather_single, reduce_scatter_single
from lightning_dp.comm.transport import Transport


class NativeTransport(Transport):
    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer, self._averaging_op(buffer), self.group)

    @override
    def _reduce_scatter(self, chunks: list[Tensor], buffer: Tensor, out: Tensor, add: bool) -> None:
        op, own = self._averaging_op(buffer), chunks[self.rank]
        if _even(chunks):
            reduce_scatter_single(_real(own), _real(buffer), op, self.group)
        else:
            for rank, chunk in enumerate(chunks):
                if chunk.numel():
                    dist.reduce(_real(chunk), op=op, group=self.group, group_dst=rank)
        if add:
            out.add_(own)
        elif out.data_ptr() != own.data_ptr():
            out.copy_(own)

    @override
    def _all_gather(self, chunks: list[Tensor], buffer: Tensor) -> None:
        if _even(chunks):
            all_gather_single(_real(buffer), _real(chunks[self.rank]), self.group)
        else:
            for rank, chunk in enumerate(chunks):
                if chunk.numel():
                    dist.broadcast(_real(chunk), group=self.group, group_src=rank)

    def _averaging_op(self, buffer: Tensor) -> "dist.ReduceOp.RedOpType":
        if dist.get_backend(self.group) == "nccl":
            return dist.ReduceOp.AVG
        buffer.div_(self.world_size)  # before the sum, which could overflow in fp16
        return dist.ReduceOp.SUM


def _even(chunks: list[Tensor]) -> bool:
    return len({chunk.numel() for chunk in chunks}) == 1


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat
