"""The memory that a layout takes on its busiest rank, worked out from sizes alone.

`lightning-dp plan` and `ZeROStrategy(stage="auto")` both use it. It counts what `bucket.py` allocates.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_dp.comm.bounds import filled_chunks
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.layout import BucketKey, BucketPlan, Split, TensorSpec, plan_buckets
from lightning_dp.engine.quantised.weights import (
    QuantisedWeight,
    inner_tensors,
    is_quantised,
    quantised_weights,
)
from lightning_dp.engine.registry import ParamEntry
from lightning_dp.engine.staging import STAGING_BUFFERS
from lightning_dp.engine.weights import needs_master


@dataclass
class ModelState:
    """The bytes that a rank keeps from step to step."""

    weights: float = 0
    gradients: float = 0
    masters: float = 0
    optimizer: float = 0

    @property
    def total(self) -> int:
        return round(self.weights + self.gradients + self.masters + self.optimizer)


@dataclass(frozen=True, eq=False)
class PlannedBucket:
    """A bucket's plan with its parameters."""

    plan: BucketPlan
    params: list[Tensor]

    @property
    def unit(self) -> int | None:
        return self.plan.bucket_key.unit

    @property
    def nbytes(self) -> int:
        return self.plan.numel * self.plan.bucket_key.dtype.itemsize


class Footprint:
    """Plans the buckets as the engine would, and adds up their memory. It allocates and gathers nothing."""

    def __init__(
        self,
        module: nn.Module,
        keys: Mapping[ParamEntry, BucketKey],
        config: EngineConfig,
        ranks: int,
        device: torch.device,
        state: Mapping[int, float],
        blocks: Sequence[nn.Module],
        cast: torch.dtype | None = None,
    ) -> None:
        """`state` has the optimizers' bytes for each element of a parameter, by the parameter's id.

        `blocks` are those of stage 3. `cast` is the dtype that the module has yet to be cast to, which `keys`
        must already have.
        """
        self._config = config
        params = {entry.index: entry.param for entry in keys}
        specs = [TensorSpec(e.index, len(e.geometry.everything), key) for e, key in keys.items()][::-1]
        self.buckets = [
            PlannedBucket(plan, [params[tensor.index] for tensor in plan.tensors])
            for plan in plan_buckets(specs, ranks, config.cap_for(specs, device))
        ]
        self.trained = [bucket for bucket in self.buckets if bucket.plan.bucket_key.trainable]
        self.units: dict[int, list[PlannedBucket]] = {}
        for bucket in self.buckets:
            if bucket.unit is not None:
                self.units.setdefault(bucket.unit, []).append(bucket)
        self.rank = self._busiest_rank(ranks)

        bucketed = set(map(id, params.values()))
        others = (t for t in (*module.parameters(), *module.buffers()) if id(t) not in bucketed)
        self.device = ModelState(
            weights=sum(stored_bytes(tensor, cast) for tensor in others if not is_quantised(tensor))
        )
        self.host, self.disk = ModelState(), ModelState()
        self.pinned_padding = 0
        """What the host's blocks waste if they are pinned, as they are for a GPU."""
        for bucket in self.buckets:
            self._add(bucket, state)
        self._gathered_quantised = 0
        self._add_quantised(module, blocks, ranks)

    def working_bytes(self, steps_in_groups: bool) -> int:
        """Two unsharded units, staging buffers, new gradients, the step's fp32 gradients, and residuals."""
        config = self._config
        sizes = {b: b.plan.numel * self._gradient_size(b) for b in self.trained}
        # These take over the buffer of their weights. See Note [Two buffers].
        alone = {unit[0] for unit in self.units.values() if len(unit) == 1 and not config.offload_optimizer}
        units = (sum(max(b.nbytes, sizes.get(b, 0) * (b in alone)) for b in u) for u in self.units.values())
        gathered = sorted(units)[-2:]
        staged = [b for b in self.trained if b.plan.sharded and b not in alone]
        staging = sorted(sizes[b] for b in staged if config.stage >= 2)[-STAGING_BUFFERS:]
        fresh = [tensor.numel * self._gradient_size(b) for b in self.trained for tensor in b.plan.tensors]
        fresh += [sizes[b] for b in self.trained if b.unit is not None and not config.offload_optimizer]
        upcast = 0 if config.offload_optimizer else self.upcast_bytes(steps_in_groups)
        keeps_residual = config.codec is not None and config.codec.error_feedback is not False
        residual = 4 * sum(bucket.plan.numel for bucket in self.trained) if keeps_residual else 0
        return (
            sum(gathered)
            + self._gathered_quantised
            + sum(staging)
            + max(fresh, default=0)
            + upcast
            + residual
        )

    def upcast_bytes(self, steps_in_groups: bool) -> int:
        """The fp32 copy of 16-bit gradients in the step: that of one bucket group, or else of all shards."""
        narrow = [len(b.plan.shard_range(self.rank)) for b in self.trained if self._gradient_size(b) == 2]
        group = min(sum(narrow), self._config.bucket_cap_bytes // 2) if steps_in_groups else sum(narrow)
        return 4 * max([*narrow, group])

    def _busiest_rank(self, ranks: int) -> int:
        loads = [0] * ranks
        for plan in (b.plan for b in self.buckets if b.plan.bucket_key.split is Split.WHOLE_TENSORS):
            for rank, chunk in filled_chunks(plan.bounds).items():
                loads[rank] += chunk.stop - chunk.start
        return loads.index(max(loads))

    def _add(self, bucket: PlannedBucket, state: Mapping[int, float]) -> None:
        config, plan, bucket_key = self._config, bucket.plan, bucket.plan.bucket_key
        shard_numel = len(plan.shard_range(self.rank))
        if bucket_key.unit is None:
            self.device.weights += bucket.nbytes
        else:
            place = self._place(config.offload_parameters)
            place.weights += self._block(place, shard_numel * bucket_key.dtype.itemsize)
        if not bucket_key.trainable:
            return
        place = self._place(config.offload_optimizer if plan.sharded else None)
        if plan.sharded and config.stage >= 2:
            place.gradients += self._block(place, shard_numel * self._gradient_size(bucket))
        else:
            self.device.gradients += plan.numel * self._gradient_size(bucket)
        if needs_master(bucket_key.dtype) and bucket_key.movable and bucket_key.optimizers:
            place.masters += self._block(place, 4 * shard_numel)
        for position, param in enumerate(bucket.params):
            elements = len(plan.local_range(position, self.rank))
            place.optimizer += state_bytes(state.get(id(param), 0), elements, bucket_key.dtype)

    def _add_quantised(self, module: nn.Module, blocks: Sequence[nn.Module], ranks: int) -> None:
        """They have no buckets. Stage 3 shards them by block, and gathers two blocks at a time."""
        sizes = quantised_blocks(module, blocks)
        if self._config.stage < 3:
            self.device.weights += sizes.total()
            return
        place = self._place(self._config.offload_parameters)
        place.weights += sum(self._block(place, -(-nbytes // ranks)) for nbytes in sizes.values())
        self._gathered_quantised = sum(sorted(sizes.values())[-2:])

    def _place(self, offload: str | None) -> ModelState:
        return {None: self.device, "cpu": self.host, "nvme": self.disk}[offload]

    def _block(self, place: ModelState, nbytes: int) -> int:
        if place is self.host:
            self.pinned_padding += pinned_bytes(nbytes) - nbytes
        return nbytes

    def _gradient_size(self, bucket: PlannedBucket) -> int:
        dtype = bucket.plan.bucket_key.dtype
        return 4 if self._config.fp32_gradients and needs_master(dtype) else dtype.itemsize


def state_bytes(per_element: float, elements: int, dtype: torch.dtype) -> float:
    """Scale an optimizer's state, which was measured in fp32, the narrowest dtype that is stepped."""
    return per_element * elements * max(dtype.itemsize / 4, 1)


def autocast_copies(matrices: Iterable[tuple[object, Tensor]], recompute: bool, sharded: bool) -> int:
    """The bytes of the 16-bit copies of weights that backward keeps. Each comes with its block, or None."""
    copies: Counter[object] = Counter()
    for block, matrix in matrices:
        if matrix.dtype.itemsize > 2 and not (sharded and matrix.requires_grad):
            copies[block] += 2 * matrix.numel()
    outside = copies.pop(None, 0)
    return outside + (max(copies.values(), default=0) if recompute else sum(copies.values()))


def stored_bytes(tensor: Tensor, cast: torch.dtype | None = None) -> int:
    """The memory of a whole tensor, or of those inside a subclass such as torchao's."""
    if is_lazy(tensor):
        return 0
    if parts := inner_tensors(tensor):
        return sum(part.nbytes for part in parts.values())
    return tensor.numel() * (cast if cast and tensor.dtype.is_floating_point else tensor.dtype).itemsize


def quantised_blocks(module: nn.Module, blocks: Sequence[nn.Module]) -> Counter[nn.Module]:
    """The bytes of the quantised weights in each block, and in each module outside the blocks."""
    enclosing = {member: block for block in blocks for member in block.modules()}
    sizes: Counter[nn.Module] = Counter()
    for weight in quantised_weights(module):
        owner = weight.places[0][0]
        sizes[enclosing.get(owner, owner)] += _quantised_bytes(weight)
    return sizes


def _quantised_bytes(weight: QuantisedWeight) -> int:
    if not weight.is_pending:
        return sum(part.nbytes for part in weight.components().values())
    tensor = weight.tensor  # It will have at most one fp32 scale for each block, or in 8 bits for each row.
    if weight.has_4_bits:
        return tensor.numel() // 2 + 4 * tensor.numel() // tensor.blocksize
    return tensor.numel() + 4 * len(tensor)


def pinned_bytes(nbytes: int) -> int:
    """The size of a block of pinned memory, which torch rounds up to a power of two."""
    return 1 << (nbytes - 1).bit_length() if nbytes else 0
