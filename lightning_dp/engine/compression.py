"""Send gradients through a codec, or as `OneBitAdam`'s momentum, and keep the error-feedback residuals."""

import copy
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.codecs import Channel, Codec
from lightning_dp.comm.codecs.codec import State
from lightning_dp.comm.codecs.formats import Sign
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.gradients import Flags, GradientRoute
from lightning_dp.engine.layout import Geometry, LocalShard, ParamView, segments_of
from lightning_dp.engine.redistribute import ShardReader
from lightning_dp.optim.onebit_adam import OneBitAdam


class Compression:
    """Gives each bucket its route, and carries residuals through layouts, loss scales and checkpoints."""

    def __init__(
        self, codec: Codec | None, stage: int, transport: Transport, read_shard: ShardReader
    ) -> None:
        self.loss_scale = 1.0  # The factor on the gradients, and so on the residuals.
        self._codec = codec
        self._stage = stage
        self._transport = transport
        self._read_shard = read_shard
        self._channels: list[Channel] = []
        self._momentum_routes: list[MomentumRoute] = []
        self._unassigned: State = {}  # The state of the parameters that have no channel at the moment.

    def use(self, buckets: Sequence[Bucket], optimizers: Sequence[Optimizer]) -> None:
        """Give `buckets` routes, which take over the state of the earlier ones. Nothing may be in flight."""
        self._check(buckets, optimizers)
        self._unassigned = self._state()
        self._channels, self._momentum_routes = [], []
        for bucket in buckets:
            bucket.gradients.route = self._route_for(bucket, optimizers)
            self._assign_state(self._channels[-1:])  # Free old residuals as the new ones are allocated.

    def close(self) -> None:
        """Keep the state for a checkpoint after `fit`, off the device."""
        self.use([], [])
        self._unassigned = {
            name: {k: v.cpu() for k, v in state.items()} for name, state in self._unassigned.items()
        }

    def follow_loss_scale(self, read_scale: Callable[[], float]) -> None:
        """Rescale the residuals. The scale is read only if a codec is in use, since that waits for it."""
        matters = self._codec is not None or self._channels
        if matters and (scale := read_scale()) != self.loss_scale and scale > 0:
            # The scale falls after a skipped step, whose gradients must not return through the residuals.
            factor = scale / self.loss_scale if scale > self.loss_scale else 0.0
            for state in self._state().values():
                if "residual" in state:
                    state["residual"].mul_(factor)
            self.loss_scale = scale

    def hides_gradients(self, optimizer: Optimizer) -> bool:
        """Whether `.grad` holds a step of the compressed momentum, whose size is mostly rounding."""
        return any(route.sent_momentum and route.optimizer is optimizer for route in self._momentum_routes)

    def local_extras(self) -> dict[str, Any]:
        """Return the codec state as this rank's row of each tensor, or nothing if the group is gone."""
        if not dist.is_initialized():
            return {}
        rank, world_size = self._transport.rank, self._transport.world_size
        rows = {
            name: {
                key: LocalShard(_rows(world_size, values), _row(rank, values), values.reshape(-1))
                for key, values in state.items()
            }
            for name, state in self._state().items()
        }
        return {"compression": {"loss_scale": self.loss_scale, "parameters": rows}} if rows else {}

    def load_extras(self, extras: Mapping[str, Any]) -> None:
        if "compression" not in extras or not self._state():
            return
        saved = extras["compression"]
        for name, state in saved["parameters"].items():
            self._unassigned[name] = {
                key: self._share_of(rows).mul_(self.loss_scale / saved["loss_scale"])
                if key == "residual"
                else self._read_row(rows, self._transport.rank % len(rows))
                for key, rows in state.items()
            }
        self._assign_state(self._channels)

    def _share_of(self, residuals: Tensor) -> Tensor:
        """Divide the saved ranks' residuals among the current ranks, keeping their mean: Note [Residuals]."""
        rank, world_size = self._transport.rank, self._transport.world_size
        total = torch.zeros(residuals.shape[1:], dtype=residuals.dtype, device="cpu")
        for saved_rank in range(rank, len(residuals), world_size):
            total += self._read_row(residuals, saved_rank)
        return total.mul_(world_size / len(residuals))

    def _read_row(self, rows: Tensor, rank: int) -> Tensor:
        row = torch.empty(rows.shape[1:], device="meta")
        return self._read_shard(rows, _rows(len(rows), row), _row(rank, row)).view(row.shape)

    def _state(self) -> State:
        return self._unassigned | {
            name: s for channel in self._channels for name, s in channel.state_dict().items()
        }

    def _assign_state(self, channels: list[Channel]) -> None:
        for channel in channels:
            channel.load_state_dict(self._unassigned)
            for segment in channel.segments:
                self._unassigned.pop(segment.name, None)

    def _route_for(self, bucket: Bucket, optimizers: Sequence[Optimizer]) -> GradientRoute:
        bucket_key = bucket.plan.bucket_key
        optimizer = optimizers[bucket_key.optimizers[0]] if len(bucket_key.optimizers) == 1 else None
        codec = Sign() if isinstance(optimizer, OneBitAdam) else self._codec
        alone = self._transport.world_size == 1
        if codec is None or alone or bucket_key.sparse or not codec.applies_to(bucket.gradients.shard.dtype):
            return GradientRoute(self._transport)
        channel = codec.open(self._transport, bucket.plan.numel, segments_of(bucket.param_views))
        self._channels.append(channel)
        if not isinstance(optimizer, OneBitAdam):
            return CodecRoute(channel, bucket.param_views)
        optimizer.compressed = True
        owner = weakref.proxy(self)  # Without a cycle, the residuals are freed with the engine.
        route = MomentumRoute(channel, bucket.param_views, optimizer, lambda: owner.loss_scale)
        self._momentum_routes.append(route)
        return route

    def _check(self, buckets: Sequence[Bucket], optimizers: Sequence[Optimizer]) -> None:
        if any(isinstance(optimizer, OneBitAdam) for optimizer in optimizers):
            if self._stage:
                raise ValueError(
                    "OneBitAdam averages whole momenta, which ZeRO shards. Use `strategy='ldp_ddp'`, or "
                    "AdamW with `compression='int4'`."
                )
            if self._codec is not None:
                raise ValueError("OneBitAdam does its own compression. Drop `compression=`, or use AdamW.")
        dtypes = {bucket.gradients.shard.dtype for bucket in buckets if not bucket.plan.bucket_key.sparse}
        if self._codec is not None and dtypes and not any(map(self._codec.applies_to, dtypes)):
            raise ValueError(
                f"{self._codec!r} cannot make gradients of {', '.join(sorted(map(str, dtypes)))} smaller. "
                "Drop `compression=`, or for 16-bit gradients use 'fp8'."
            )


class CodecRoute(GradientRoute):
    """Sends gradients through a codec's channel, and tells it which of them this rank lacks.

    If no rank has a gradient, it stays None and what was sent is lost. So its residual must not be sent.
    """

    def __init__(self, channel: Channel, param_views: list[ParamView]) -> None:
        super().__init__(channel.transport)
        self._channel = channel
        self._param_views = param_views

    @override
    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        return self._channel.all_reduce(buffer, self._without(contributed))

    @override
    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, contributed: Flags, add: bool = False
    ) -> Pending:
        return self._channel.reduce_scatter(buffer, bounds, out, add, self._without(contributed))

    def _without(self, flags: Flags) -> set[str]:
        return {view.name for view, flag in zip(self._param_views, flags, strict=True) if not flag}


class MomentumRoute(CodecRoute):
    """See Note [Momentum travels as a gradient] in `optim/onebit_adam.py`."""

    def __init__(
        self,
        channel: Channel,
        param_views: list[ParamView],
        optimizer: OneBitAdam,
        loss_scale: Callable[[], float],
    ) -> None:
        super().__init__(channel, param_views)
        self.optimizer = optimizer
        self.sent_momentum = False  # Whether the last reduction was past the warm-up.
        self._loss_scale = loss_scale

    @override
    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        offsets = self.optimizer.momentum_offsets([view.param for view in self._param_views])
        self.sent_momentum = offsets is not None
        if offsets is None:
            return self._transport.all_reduce(buffer)
        by_factor: dict[float, list[tuple[Tensor, Tensor]]] = {}
        for view, offset in zip(self._param_views, offsets, strict=True):
            if offset is not None:
                momentum, factor = offset
                pair = (view.whole_in(buffer), momentum)
                by_factor.setdefault(factor * self._loss_scale(), []).append(pair)

        def shift(sign: int) -> None:
            for factor, pairs in by_factor.items():
                gradients, momenta = zip(*pairs, strict=True)
                torch._foreach_add_(gradients, momenta, alpha=sign * factor)

        shift(1)
        return super().all_reduce(buffer, contributed).followed_by(partial(shift, -1))

    @override
    def after_reduction(self, present: Flags) -> None:
        if self.sent_momentum:  # Otherwise the errors of unused momenta would pile up.
            self._channel.forget(self._without(present))


def codec_for_stage(codec: Codec | None, stage: int) -> Codec | None:
    """Avoid error feedback at stages 2 and 3 if possible, since a residual is as large as all gradients."""
    if codec is None or stage < 2 or codec.error_feedback is False:
        return codec
    cost = f"{codec!r} keeps a residual of four bytes a parameter on every rank, which ZeRO cannot shard"
    if stage == 3 and codec.sends_a_part:
        raise ValueError(
            f"{cost}, so stage 3 would save little memory. Use `compression='int4'` or 'fp8' with "
            "`weight_compression='int8'`, or `stage=1`."
        )
    if codec.error_feedback or codec.sends_a_part:
        warnings.warn(
            f"{cost}. Without one, `compression='int4'` saves nearly as much traffic.", stacklevel=1
        )
        return codec
    codec = copy.copy(codec)
    codec.error_feedback = False
    return codec


def _rows(count: int, row: Tensor) -> Geometry:
    return Geometry.of(torch.empty(count, *row.shape, device="meta"))


def _row(rank: int, row: Tensor) -> range:
    return range(rank * row.numel(), (rank + 1) * row.numel())
