"""Norms, clipping and unscaling of gradients that may be spread over the ranks."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_dp.comm.transport import Transport
from lightning_dp.engine.offload import is_swapped, trim


@dataclass
class LocalGradients:
    """This rank's part of some parameters' averaged gradients. All ranks must call the same methods."""

    transport: Transport
    sharded: bool = False  # Whether any rank has shards, so that results must be combined.
    shards: list[Tensor] = field(default_factory=list)  # No other rank counts these in a norm.
    replicated: list[Tensor] = field(default_factory=list)
    # Other ranks' shards that user code has gathered. They are scaled too, but do not count in a norm.
    copies: list[Tensor] = field(default_factory=list)
    may_clip: bool = True

    @torch.no_grad()
    def norm(self, order: float = 2.0) -> Tensor:
        parts = [self._norm(self.replicated, order).view(1)]
        if self.sharded:
            parts.append(self.transport.collect(self._norm(self.shards, order)))
        return torch.linalg.vector_norm(torch.cat(parts), order)

    @torch.no_grad()
    def clip_by_norm(self, limit: float) -> None:
        if not self.may_clip:
            return _warn_of_no_clip()
        multiply(self.all(), (limit / (self.norm() + 1e-6)).clamp_(max=1.0))

    @torch.no_grad()
    def clip_by_value(self, limit: float) -> None:
        if not self.may_clip:
            return _warn_of_no_clip()
        for tensors in _by_device_and_dtype(self.all()):
            torch._foreach_clamp_min_(tensors, -limit)
            torch._foreach_clamp_max_(tensors, limit)

    @torch.no_grad()
    def unscale(self, inverse_scale: Tensor) -> Tensor:
        """Multiply by `inverse_scale`, and return 1 if any rank has a non-finite value, or else 0."""
        overflow = torch.zeros((), dtype=torch.float32, device=self.transport.device)
        for tensors in _by_device_and_dtype(self.all()):
            found = torch.zeros((), dtype=torch.float32, device=tensors[0].device)
            torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, inverse_scale.to(found))
            overflow = torch.maximum(overflow, found.to(overflow))
        return self.transport.collect(overflow).max() if self.sharded else overflow

    def all(self) -> list[Tensor]:
        return [*self.shards, *self.replicated, *self.copies]

    def _norm(self, tensors: list[Tensor], order: float) -> Tensor:
        if not 0 < order <= math.inf:
            raise ValueError(f"The order of a gradient norm must be positive, got {order}.")
        # Norms are fp64, so that ranks whose shards have different dtypes send the same number of bytes.
        norms = [torch.zeros(1, dtype=torch.float64, device=self.transport.device)]
        for group in _by_device_and_dtype(tensors):
            norms.append(torch.stack(torch._foreach_norm(group, order, dtype=_wide(group[0]))).to(norms[0]))
        return torch.linalg.vector_norm(torch.cat(norms), order)


@torch.no_grad()
def multiply(gradients: list[Tensor], factor: Tensor) -> None:
    """Multiply gradients of any devices and dtypes by a scalar, in place."""
    if factor.is_cpu and factor == 1:  # On a GPU, this comparison would make the host wait.
        return
    for tensors in _by_device_and_dtype([g._values() if g.is_sparse else g for g in gradients]):
        torch._foreach_mul_(tensors, factor.to(tensors[0].device, _wide(tensors[0]).to_real()))


def _warn_of_no_clip() -> None:
    warnings.warn(
        "OneBitAdam's warm-up is over, and with it clipping: the ranks now share their momentum, so there "
        "is no averaged gradient to clip. `OneBitAdam(max_update=...)` bounds the steps from here on.",
        stacklevel=1,
    )


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _by_device_and_dtype(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if is_swapped(tensor):  # Swapped tensors go one at a time, to bound the mapped memory.
            yield [tensor]
            trim()
        else:
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    yield from groups.values()
