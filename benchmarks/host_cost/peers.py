"""Stand-ins for all ranks but the first. They agree with it, and their messages are as large as its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.host_cost.meta_device import META, replace
from lightning_dp.checkpoint import folder_writer
from lightning_dp.checkpoint.format import new_save_id
from lightning_dp.comm import messages
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.topology import distances
from lightning_dp.engine import redistribute

RANKS_PER_NODE = 8
_TOKEN = new_save_id()


class Peers:
    def __init__(self, world_size: int, hold_shards: bool) -> None:
        """If the peers do not `hold_shards`, rank 0 saves everything."""
        self.messages = 0
        """How many rank 0 has sent on the control plane."""
        self._world_size, self._hold_shards = world_size, hold_shards

    def install(self) -> None:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=self._world_size)
        new_group, move_state = dist.new_group, redistribute.move_state
        replace("torch.distributed.new_group", lambda ranks, _, __, **rest: new_group(ranks, **rest))
        replace("torch.distributed.get_backend_config", lambda _: "cuda:nccl")
        replace("torch.distributed.ProcessGroup._get_sequence_number_for_group", lambda _: 0)
        replace("lightning_dp.loop.supervision.Supervisor.watch", lambda *_: None)
        replace("lightning_dp.comm.control.ControlPlane.connect_directly", lambda *_: None)
        replace("lightning_dp.comm.control.ControlPlane._shift", self._shift)
        replace("lightning_dp.comm.messages.exchange", self._exchange)
        replace("lightning_dp.engine.relayout.move_state", lambda *args: self._move(move_state, *args))
        replace("lightning_dp.checkpoint.gathering.fold", self._fold_listings)
        replace("lightning_dp.checkpoint.gathering._excess", lambda *_: 0)
        replace("lightning_dp.checkpoint.folder_writer.fold", self._fold_tables)
        replace("lightning_dp.checkpoint.folder_writer.new_save_id", lambda: _TOKEN)

    def write_their_files(self, folder: Path) -> None:
        folder.mkdir()
        for rank in range(1, self._world_size):
            (folder / f"__{rank}_{_TOKEN}{folder_writer.format.SHARD_SUFFIX}").touch()

    def _shift(self, values: list[int], distance: int) -> list[int]:
        self.messages += 1
        return list(values)

    def _exchange(self, _: Any, outgoing: Mapping[int, Any], sources: Iterable[int], *__: Any) -> Any:
        self.messages += len(outgoing)
        return dict(zip(sources, outgoing.values(), strict=False))

    def _move(
        self, move_state: Callable[..., Iterator[Any]], moves: Sequence[redistribute.Move], *rest: Any
    ) -> Any:
        """Weights are passed on as usual, and what arrives has the right sizes."""
        deliver = redistribute.deliver
        parcels: dict[int, dict[int, Tensor]] = {}
        for move in moves:
            for source, part in move.sources(0):
                parcels.setdefault(source, {})[move.index] = torch.empty(len(part), device=META)
        parcels.pop(0, None)

        def deliver_both_ways(*args: Any) -> dict[int, dict[int, Tensor]]:
            deliver(*args)
            return parcels

        with patch.object(redistribute, "deliver", deliver_both_ways):
            yield from move_state(moves, *rest)

    def _fold_listings(self, _: ControlPlane, message: Any, combine: Callable[[Any, Any], Any]) -> Any:
        for _child in distances(self._world_size):
            reply = message + " " if isinstance(message, str) else message  # equal texts would not be parsed
            message = combine(message, messages.from_bytes(messages.to_bytes(reply)))
        return message

    def _fold_tables(self, _: ControlPlane, table: Tensor, combine: Callable[[Any, Any], Tensor]) -> Tensor:
        for child in distances(self._world_size):
            reply = table[: len(table) if self._hold_shards else 0].clone()
            reply[:, folder_writer.RANK] += child
            table = combine(table, reply.clone())  # a message is copied when received, and when decoded
        return table
