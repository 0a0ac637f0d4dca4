"""Record the collectives that each rank launches on a transport, and compare the ranks' sequences."""

from collections import defaultdict
from itertools import zip_longest

import torch.distributed as dist

from lightning_dp.comm.transport import Transport

launched = defaultdict(list)
"""In this process, by group: each collective's operation, size and dtype."""


def record():
    """On every kind of transport, from now on."""

    def recording(name, describe):
        method = getattr(Transport, name)

        def call(transport, *args, **kwargs):
            if (key := vars(transport).get("_recorded_as")) is None:
                ranks = dist.distributed_c10d._world.pg_group_ranks.get(vars(transport).get("group"))
                key = transport._recorded_as = (transport.group.group_name, *ranks) if ranks else ()
            launched[key].append((name, *describe(*args)))
            return method(transport, *args, **kwargs)

        setattr(Transport, name, call)

    for name in ("all_reduce", "reduce_scatter", "all_gather"):
        recording(name, lambda buffer, *_: (buffer.numel(), str(buffer.dtype)))
    recording("run", lambda _job, _sent, *buffers: [(b.numel(), str(b.dtype)) for b in buffers[:1]])


def assert_same_order(by_rank):
    """A rank that has failed or left may have stopped early, but nothing else may differ."""
    for group in {group for sequences in by_rank.values() for group in sequences if group}:
        members = {rank: sequences[group] for rank, sequences in by_rank.items() if group in sequences}
        for position, calls in enumerate(zip_longest(*members.values())):
            found = dict(zip(members, calls, strict=True))
            assert len(set(calls) - {None}) == 1, (
                f"collective {position} of group {group} is, by rank, {found}"
            )
