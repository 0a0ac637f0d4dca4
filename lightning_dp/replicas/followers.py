"""*Followers* are the tensors that the outer optimizer does not step: buffers and frozen parameters.

Most never change, so replicas compare checksums and send only what differs. Floating-point values are
averaged, with no momentum, which could make a variance negative. Others come from the busiest replica.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_dp.engine.paged_weights import checksum
from lightning_dp.engine.registry import describe, require_same
from lightning_dp.replicas.link import HOST, Link, shares_of
from lightning_dp.replicas.weights import ReplicaWeights

_BATCH_BYTES = 2**26


def checksums(weights: ReplicaWeights, names: Iterable[str]) -> dict[str, int]:
    """Empty on all but the replica's first rank, which owns the followers."""
    return {name: checksum(values) for name in names if (values := weights.read(name)) is not None}


def differing(by_replica: Sequence[Mapping[str, int]]) -> list[str]:
    names = dict.fromkeys(name for sums in by_replica for name in sums)
    return [name for name in names if len({sums.get(name) for sums in by_replica}) > 1]


def merged(
    weights: ReplicaWeights, link: Link, names: Sequence[str], work: Sequence[int]
) -> Iterator[tuple[str, Tensor | None]]:
    """The values that the replicas agree on, for `weights.write`. All ranks must call it, after a meeting."""
    if not names:
        return
    present = [name for name in names if name in weights.tensors]
    descriptions = [describe(name, weights.tensors[name]) for name in present]
    require_same(
        link.world, "buffers or parameters (`broadcast_buffers=False` lets buffers differ)", descriptions
    )
    for batch in _batches(weights, present):
        read = ((name, weights.read(name)) for name in batch)
        own = {name: values.to(HOST, copy=True).contiguous() for name, values in read if values is not None}
        reports = link.world.share_all({name: _damage(values) for name, values in own.items()})
        _merge(own, link, work, [mates[0] for mates in link.by_replica(reports)])
        yield from ((name, own.get(name)) for name in batch)


def _damage(values: Tensor) -> int:
    """Infinities may be meant, as in a mask, so they count only against a replica that has none."""
    return 2 if values.isnan().any() else int(values.isinf().any())


def _merge(own: dict[str, Tensor], link: Link, work: Sequence[int], damage: Sequence[dict[str, int]]) -> None:
    averaged: dict[torch.dtype, list[Tensor]] = {}
    copied: dict[int, list[Tensor]] = {}
    for name, values in own.items():
        levels = [replica[name] for replica in damage]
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
