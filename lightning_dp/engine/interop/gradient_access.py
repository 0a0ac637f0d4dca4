"""Give access to the averaged gradients: as local shards for clipping, or gathered for user code."""

import warnings
from collections.abc import Collection, Sequence
from itertools import compress, islice

from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.clipping import LocalGradients, multiply
from lightning_dp.engine.gradient_shards import OffloadedShards, ShardedGradients
from lightning_dp.engine.gradients import ReplicatedGradients


class GradientAccess:
    """Finds each parameter's gradient in the buckets, and checks that the ranks edit gradients equally."""

    def __init__(self, control: ControlPlane, transport: Transport) -> None:
        self._control = control
        self._transport = transport
        self.use([])
        control.register(Op.READ_GRADIENTS, self._handle_read)

    def use(self, buckets: Sequence[Bucket]) -> None:
        self.sharded = [b.gradients for b in buckets if isinstance(b.gradients, ShardedGradients)]
        self._places = {id(view.param): (g, view) for g in self.sharded for view in g.param_views}

    def apply_zeroing(self) -> None:
        for gradients in self.sharded:
            gradients.apply_zeroing()

    def local(self, params: Sequence[Tensor], per_rank: Collection[int]) -> LocalGradients:
        """Collect this rank's part of the gradients. `per_rank` has the ids of unsynchronised parameters."""
        self.apply_zeroing()
        local = LocalGradients(self._transport, sharded=bool(per_rank))
        for key, param in {id(param): param for param in params}.items():
            if key not in self._places:
                counted = local.shards if key in per_rank else local.replicated
                if param.grad is not None and param.grad.is_sparse:
                    counted.append(param.grad.copy_(param.grad.coalesce())._values())
                elif param.grad is not None:
                    counted.append(param.grad)
                continue
            local.sharded = True
            gradients, view = self._places[key]
            if gradients.has(view):
                if view.local_range:
                    local.shards.append(view.shard_in(gradients.shard))
                if gradients.whole is not None:
                    flat = view.geometry.flatten(view.whole_in(gradients.whole))
                    local.copies += [flat[: view.local_range.start], flat[view.local_range.stop :]]
        return local

    def multiply(self, params: Sequence[Tensor], factor: Tensor) -> None:
        """Multiply the gradients of whole optimizers, averaged or not, without communicating."""
        later: set[OffloadedShards] = set()
        now, unreduced = [], []
        for param in params:
            gradients, view = self._places.get(id(param), (None, None))
            if gradients is not None and view is not None and not gradients.has(view):
                unreduced += [] if param.grad is None else [param.grad]
            elif isinstance(gradients, OffloadedShards) and gradients.whole is None and not factor.is_cpu:
                later.add(gradients)
            else:
                now.append(param)
        multiply(self.local(now, ()).all() + unreduced, factor)
        for gradients in later:
            gradients.multiply_later(factor)

    def take_edits_from(self, source: int, bucket: Bucket) -> None:
        """Copy `source`'s gradients to the ranks that skipped backward, which got theirs too late to clip."""
        gradients = bucket.gradients
        if isinstance(gradients, ShardedGradients):
            values = gradients.whole  # Only gathered gradients can have been edited.
        else:
            values = gradients.buffer if isinstance(gradients, ReplicatedGradients) else None
        if values is not None:
            broadcast_tensors([values], self._control.device_group, self._transport.device, source)
        dropped = [view.param.grad is None and self._control.rank == source for view in bucket.param_views]
        for view in compress(bucket.param_views, self._control.maximum(dropped)):
            view.param.grad = None

    def compare_averages(self, buckets: Sequence[Bucket]) -> tuple[list[Bucket], list[Bucket]]:
        """Split the fully averaged buckets into those that all ranks have treated equally, and the rest."""
        self.apply_zeroing()
        flags: list[int] = []
        for gradients in (bucket.gradients for bucket in buckets):
            treatment = hash((gradients.digest_cleared(), *map(gradients.has, gradients.param_views)))
            flags += [not gradients.is_averaged(), treatment, ~treatment]
        agreed = iter(self._control.maximum(flags) if flags else ())
        equal, different = list[Bucket](), list[Bucket]()
        for bucket in buckets:
            is_local, highest, inverse_of_lowest = islice(agreed, 3)
            if not is_local:
                (equal if highest == ~inverse_of_lowest else different).append(bucket)
        return equal, different

    def expect_equal_edits(self, buckets: Sequence[Bucket]) -> None:
        """Check that the gradients that user code has gathered are equal. All ranks must call it."""
        for gradients in (bucket.gradients for bucket in buckets):
            if isinstance(gradients, ShardedGradients) and gradients.whole is not None:
                gradients.apply_zeroing()
                for view in filter(gradients.has, gradients.param_views):  # Padding may hold anything.
                    self._control.consistency.expect_equal(
                        view.whole_in(gradients.whole),
                        f"The ranks changed the gradient of '{view.name}' in different ways, or only some "
                        "did, and each steps a part of it. Change it alike on all ranks.",
                    )

    def gather(self, gradients: ShardedGradients) -> None:
        if self._control.rank == 0:
            warnings.warn(
                "Reading or changing `.grad` under ZeRO gathers whole gradients, at a cost. "
                "`self.clip_gradients(...)` and `trainer.strategy.gradient_norm()` work on the shards.",
                stacklevel=1,
            )
        self._handle_read(self._control.negotiate(Op.READ_GRADIENTS, self.sharded.index(gradients)))

    def _handle_read(self, requests: list[Request]) -> None:
        for gradients in (self.sharded[number] for number in sorted({r.subject for r in requests})):
            if any(self._control.maximum([gradients.is_open])):
                raise RuntimeError(
                    f"Rank {requests[0].rank} read gradients near '{gradients.param_views[0].name}' "
                    "when another rank had already begun its next backward. Read gradients on all ranks, or "
                    "before the step, in `on_before_optimizer_step`."
                )
            gradients.gather()
