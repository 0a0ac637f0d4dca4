"""Reads and writes one replica's tensors by name, whole and in full precision, whatever their layout.

Layouts change in mid-run and differ between replicas, so nothing that replicas share may depend on one.
Each tensor is instead read by one rank of the replica, its *owner*, and written from there.

*Followers* are the tensors that the outer optimizer does not step: buffers and frozen parameters. Most never
change, so replicas compare checksums and send only what differs. Floating-point followers are averaged
without momentum, which could make a variance negative. Others come from the replica that has worked most.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.diloco.groups import HOST, ReplicaLink, shares_of
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.layout import Geometry, LocalShard
from lightning_dp.engine.offload import transfer
from lightning_dp.engine.registry import describe, parameters_of, require_same, shared_tensors
from lightning_dp.engine.zero3.module import commit_edits, flush, units_in
from lightning_dp.engine.zero3.units import local_shard_of, unit_of
from lightning_dp.engine.zero3.weights import checksum

_BATCH_BYTES = 2**26


class ReplicaWeights:
    """The rounds' access to the model. All ranks of the replica make the same calls, inside `opened`."""

    def __init__(
        self,
        module: nn.Module,
        control: ControlPlane,
        device: torch.device,
        *,
        optimizers: Callable[[], Sequence[Optimizer]],
        buckets: Callable[[], Sequence[Bucket]],
        copies: Callable[[], Mapping[str, nn.Module]],
        plain_name: Callable[[str], str],
        with_buffers: bool,
    ) -> None:
        """`copies` are models that are derived from `module`, such as a moving average."""
        self.control = control
        self.device = device
        self.tensors: dict[str, Tensor] = {}
        self.derived: set[str] = set()  # The names of the tensors of `copies`.
        self._module = module
        self._optimizers, self._buckets, self._copies = optimizers, buckets, copies
        self._plain_name = plain_name
        self._with_buffers = with_buffers
        self._params: dict[str, Tensor] = {}
        self._optimized: set[int] = set()
        self._masters: dict[int, tuple[LocalShard, bool]] = {}
        self._has_written = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Find the model's present tensors. After a write, refresh the unsharded copies of ZeRO-3."""
        commit_edits(self._module)
        self.control.negotiate(Op.SYNC_BUFFERS)
        flush(self._module)
        self._discover()
        self._has_written = False
        try:
            with torch.no_grad():
                yield
        finally:
            self._masters = {}  # These are views, which would keep an old layout's memory alive.
        if self._has_written:
            for unsharder in dict.fromkeys(unit.unsharder for unit in units_in(self._module)):
                unsharder.regather()

    def is_trained(self, name: str) -> bool:
        """A parameter that is frozen only during another optimizer's turn still has its gradient."""
        tensor = self.tensors[name]
        return id(tensor) in self._optimized and (tensor.requires_grad or tensor.grad is not None)

    def template(self, name: str) -> Tensor:
        """Return a meta tensor with the shape and dtype that `read` gives."""
        tensor = self.tensors[name]
        return _real(torch.empty(tensor.shape, dtype=_precise(tensor.dtype), device="meta"))

    def read(self, name: str, owner: int = 0) -> Tensor | None:
        """Return the values on their owner, and None on other ranks. Use them at once, and only to read."""
        tensor = self.tensors[name]
        master, master_is_sharded = self._masters.get(id(tensor), (None, False))
        own, dtype = local_shard_of(tensor), _precise(tensor.dtype)
        if own is None and not master_is_sharded:
            if self.control.rank != owner:
                return None
            values = tensor.detach()
            return _real(
                values.to(dtype) if master is None else _with_master_precision(values, master.values)
            )
        if own is None:
            assert master is not None
            own = LocalShard(master.geometry, master.elements, _slice_of(tensor.detach(), master))
        whole = torch.zeros(len(own.geometry.everything), dtype=dtype, device=self.device)
        if own.elements:
            values = own.values.to(self.device, tensor.dtype)
            place = own.geometry.view(whole, own.elements.start, own.elements)
            place.copy_(values if master is None else _with_master_precision(values, master.values))
        if self.control.world_size > 1:  # a sum with zeros is exact
            dist.reduce(_real(whole), group=self.control.device_group, group_dst=owner)
        return _real(_shaped(whole, own.geometry)) if self.control.rank == owner else None

    def write(self, name: str, values: Tensor | None, owner: int = 0) -> None:
        """Write the owner's `values` to the tensor and its master weights, on all ranks of the replica."""
        tensor = self.tensors[name]
        if self.control.world_size > 1:
            buffer = torch.empty_like(self.template(name), device=self.device)
            values = buffer if values is None else buffer.copy_(values)
            if values.numel():
                raw = values.view(-1).view(torch.uint8)
                dist.broadcast(raw, group=self.control.device_group, group_src=owner)
        assert values is not None
        if tensor.is_complex():
            values = torch.view_as_complex(values.clone(memory_format=torch.contiguous_format))
        own, (master, _) = local_shard_of(tensor), self._masters.get(id(tensor), (None, False))
        if own is None:
            tensor.data.copy_(values)
        for shard in (own, master):
            if shard is not None and shard.elements:
                transfer(shard.values, _slice_of(values, shard))
        self._has_written = True

    def _discover(self) -> None:
        optimized = {
            f"<parameter {position} of optimizer {number}>": param
            for number, optimizer in enumerate(self._optimizers())
            for position, param in enumerate(parameters_of(optimizer))
        }
        self._optimized = set(map(id, optimized.values()))
        in_module = set(map(id, self._module.parameters()))
        outside = [(name, param) for name, param in optimized.items() if id(param) not in in_module]
        # A parameter keeps its first name, also when pruning renames it or another takes its place.
        known = set(map(id, self._params.values()))
        for name, param in (*shared_tensors(self._module, buffers=False), *outside):
            if id(param) not in known and _is_ordinary(param):
                known.add(id(param))
                name = self._plain_name(name)
                while name in self._params:
                    name += "'"
                self._params[name] = param
        derived = {
            f"{prefix}.{name}": tensor
            for prefix, copy in self._copies().items()
            for name, tensor in (*copy.named_parameters(), *copy.named_buffers())
            if _is_ordinary(tensor)
        }
        self.tensors, self.derived = {**self._params, **self._buffers(), **derived}, set(derived)
        self._masters = {
            id(view.param): (
                LocalShard(view.geometry, view.local_range, view.shard_in(master)),
                bucket.plan.sharded,
            )
            for bucket in self._buckets()
            if bucket.weights is not None and (master := bucket.weights.master) is not None
            for view in bucket.param_views
        }

    def _buffers(self) -> dict[str, Tensor]:
        """Return the buffers that a checkpoint would hold."""
        shared = dict(shared_tensors(self._module)) if self._with_buffers else {}
        return {
            self._plain_name(full_name): buffer
            for prefix, owner in self._module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if (full_name := f"{prefix}.{name}".lstrip(".")) in shared
            and name not in owner._non_persistent_buffers_set
            and _is_ordinary(buffer)
        }


def _is_ordinary(tensor: Tensor) -> bool:
    """Sparse and quantised tensors that are not trained stay as each replica has them."""
    if unit_of(tensor) is not None or tensor.requires_grad:
        return True
    return tensor.layout == torch.strided and not tensor.is_quantized and type(tensor.data) is Tensor


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _with_master_precision(weight: Tensor, master: Tensor) -> Tensor:
    """Return the master's values, except where user code has written the weight since the last step."""
    master = master.to(weight.device)
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def _slice_of(whole: Tensor, shard: LocalShard) -> Tensor:
    return shard.geometry.view(shard.geometry.flatten(whole), shard.elements.start, shard.elements)


def _shaped(flat: Tensor, geometry: Geometry) -> Tensor:
    return geometry.view(flat, 0, geometry.everything)


def follower_checksums(weights: ReplicaWeights, names: Iterable[str]) -> dict[str, int]:
    """The result is empty on all but the replica's first rank, which owns the followers."""
    return {name: checksum(values) for name in names if (values := weights.read(name)) is not None}


def differing_followers(by_replica: Sequence[Mapping[str, int]]) -> list[str]:
    names = dict.fromkeys(name for sums in by_replica for name in sums)
    return [name for name in names if len({sums.get(name) for sums in by_replica}) > 1]


def merged_followers(
    weights: ReplicaWeights, link: ReplicaLink, names: Sequence[str], work: Sequence[int]
) -> Iterator[tuple[str, Tensor | None]]:
    """Yield the values that the replicas agree on, for `weights.write`. All ranks must have negotiated."""
    if not names:
        return
    present = [name for name in names if name in weights.tensors]
    descriptions = [describe(name, weights.tensors[name]) for name in present]
    what = "buffers or parameters (`broadcast_buffers=False` lets buffers differ)"
    require_same(link.world, what, descriptions)
    for batch in _batches(weights, present):
        read = ((name, weights.read(name)) for name in batch)
        own = {name: values.to(HOST, copy=True).contiguous() for name, values in read if values is not None}
        reports = link.world.share_all({name: _non_finite_level(values) for name, values in own.items()})
        _merge(own, link, work, [ranks[0] for ranks in link.by_replica(reports)])
        yield from ((name, own.get(name)) for name in batch)


def _non_finite_level(values: Tensor) -> int:
    """Rate NaN as worse than infinity, which may be meant, as in a mask. Only the best replicas count."""
    return 2 if values.isnan().any() else int(values.isinf().any())


def _merge(
    own: dict[str, Tensor], link: ReplicaLink, work: Sequence[int], non_finite: Sequence[dict[str, int]]
) -> None:
    averaged: dict[torch.dtype, list[Tensor]] = {}
    copied: dict[int, list[Tensor]] = {}
    for name, values in own.items():
        levels = [replica[name] for replica in non_finite]
        shares = shares_of(work, [level == min(levels) for level in levels])
        if values.is_floating_point() and sum(map(bool, shares)) > 1:
            averaged.setdefault(values.dtype, []).append(link.scale(values, shares).view(-1))
        else:
            copied.setdefault(shares.index(max(shares)), []).append(values)
    for tensors in averaged.values():
        flat = torch.cat(tensors)
        link.average(flat)
        torch._foreach_copy_(tensors, flat.split(list(map(len, tensors))))
    for replica, tensors in copied.items():
        link.copy_from(replica, tensors)


def _batches(weights: ReplicaWeights, names: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name in names:
        batch.append(name)
        size += weights.template(name).nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
