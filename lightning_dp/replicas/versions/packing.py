"""A rank's gradients as one flat host buffer, and back."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lightning_dp.comm.lanes import drain, host_buffer

_ALIGNMENT = 16  # elements


class Packing:
    """A buffer begins with the loss, and with flags for the gradients that exist and those that are sparse.

    Frozen parameters come last, and a buffer ends after its last gradient, so they cost nothing until thawed.
    """

    def __init__(
        self, params: Sequence[Tensor], trainable: Sequence[int], known: set[Tensor], device: torch.device
    ) -> None:
        self.known = known
        """`params`, and the parameters that are left out on purpose."""
        order = sorted(range(len(params)), key=lambda index: not trainable[index])
        self.params = [params[index] for index in order]
        self._device = device
        is_double = any(param.dtype.to_real() == torch.float64 for param in params)
        self._dtype = torch.float64 if is_double else torch.float32
        self._head = 2 + 2 * len(params)
        sizes = [self._head, *(param.numel() * (1 + param.is_complex()) for param in self.params)]
        self._bounds = list(accumulate(size + -size % _ALIGNMENT for size in sizes))
        self._strides = [torch.empty_like(param, device="meta").stride() for param in self.params]
        self.usual_bytes = self._bounds[sum(trainable)] * self._dtype.itemsize

    def clear(self) -> None:
        for param in self.params:
            param.grad = None

    @torch.no_grad()
    def pack(self, loss: Tensor | None, scale: float) -> Tensor:
        """Copy the gradients, without the loss `scale`, which may change before they count."""
        grads = [param.grad for param in self.params]
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        flat = self.padded(None, self._bounds[max(present, default=-1) + 1])
        for index, grad in present.items():
            self._view(flat, index).copy_(grad.to_dense(), non_blocking=True)
        flags = [
            loss is not None,
            *(g is not None for g in grads),
            *(g is not None and g.is_sparse for g in grads),
        ]
        flat[1 : self._head] = torch.tensor(flags, device="cpu")
        if loss is not None:
            flat[0].copy_(loss.sum(), non_blocking=True)
        drain(self._device)
        if scale != 1:
            flat[self._head :].div_(scale)
        return flat

    @torch.no_grad()
    def unpack(self, flat: Tensor, factor: float, scale: float) -> Tensor | None:
        """Put `flat` times `factor` and the loss `scale` into `.grad`. Return the loss, if there was one."""
        has_loss, *flags = flat[1 : self._head].tolist()
        flat = flat.to(self._device, non_blocking=True)
        if factor * scale != 1:
            flat[self._head :].mul_(factor * scale)
        for index, param in enumerate(self.params):
            grad = self._view(flat, index).to(param.device, param.dtype) if flags[index] else None
            param.grad = grad.to_sparse(1) if grad is not None and flags[len(self.params) + index] else grad
        return flat[0] * factor if has_loss else None

    def padded(self, flat: Tensor | None, numel: int) -> Tensor:
        numel = max(numel, self._bounds[0])
        if flat is not None and len(flat) == numel:
            return flat
        longer = host_buffer(numel, self._dtype, self._device).zero_()
        if flat is not None:
            longer[: len(flat)] = flat
        return longer

    def add(self, total: Tensor | None, flat: Tensor) -> Tensor:
        if total is None:
            return flat
        shorter, longer = sorted((total, flat), key=len)
        longer[: len(shorter)].add_(shorter)
        return longer

    def _view(self, flat: Tensor, index: int) -> Tensor:
        """With the parameter's strides, which fused optimizers count on."""
        param, start = self.params[index], self._bounds[index]
        if param.is_complex():
            flat, start = flat.view(self._dtype.to_complex()), start // 2
        return flat.as_strided(param.shape, self._strides[index], start)
