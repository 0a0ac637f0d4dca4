"""Steps torchao's and bitsandbytes' optimizers on whole blocks of the shards. See Note [Quantised state].

`fully_shard` cuts a parameter between rows, which may be within a block. The rank that holds a block's first
element then steps all of it: it borrows the rest from the next ranks before the step, and returns it after.

    rows     |      rank 0      |      rank 1      |
    blocks   |   0   |   1   |   2   |   3   |  4  |
    steps    |        rank 0         |   rank 1    |

Two small all-gathers serve all such parameters. The state is sharded as under ZeRO, by an `OptimizerState`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.comm.control import TIMEOUT_BETWEEN_RUNS
from lightning_dp.engine.interop import quantised_state
from lightning_dp.engine.interop.quantised_state import StateBlocks
from lightning_dp.engine.layout import Geometry
from lightning_dp.engine.offload import OffloadTarget
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.registry import ParamEntry, Registry, parameters_of
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.shard import Shard


@dataclass(frozen=True)
class _Division:
    """How the ranks of a replica divide the flattened elements of a parameter of one shape."""

    shape: torch.Size
    ranks: int
    block: int

    @cached_property
    def chunk(self) -> int:
        """How many elements each rank holds, except for the last ones."""
        return -(-self.shape[0] // self.ranks) * self.shape[1:].numel()

    @property
    def cuts_blocks(self) -> bool:
        return self.chunk % self.block != 0 and self.chunk < self.shape.numel()

    def held(self, rank: int) -> range:
        return range(self.shape.numel())[rank * self.chunk : (rank + 1) * self.chunk]

    def stepped(self, rank: int) -> range:
        start, stop = (-(-end * self.chunk // self.block) * self.block for end in (rank, rank + 1))
        return range(self.shape.numel())[start:stop]

    @cached_property
    def holders(self) -> dict[int, range]:
        return {rank: elements for rank in range(self.ranks) if (elements := self.stepped(rank))}


class BlockSteps:
    """Shards the state of one optimizer, and shows it this rank's blocks during a step.

    It takes the place of a `ManagedOptimizer`, so that class's static methods save and load the state.
    """

    def __init__(self, optimizer: Optimizer, blocks: StateBlocks, context: MeshContext) -> None:
        ManagedOptimizer.release_previous(optimizer)
        self._optimizer, self._blocks = optimizer, blocks
        self._transport = context.within_replica
        self._registry = Registry(nn.Module())
        self._divisions: dict[torch.Size, _Division] = {}
        self._borrowing: list[tuple[Tensor, _Division, Tensor | None]] = []
        offload = OffloadTarget(context.settings.device, context.settings.cpu_offload)
        self.state = OptimizerState(optimizer, self._registry, context.ordering.control, offload, read_shard)
        vars(optimizer).update(_lightning_dp_stepper=self, __getstate__=self.state.fields_for_a_copy)
        self.discover()

    @staticmethod
    def of(optimizer: Optimizer) -> "BlockSteps | None":
        stepper = vars(optimizer).get("_lightning_dp_stepper")
        return stepper if isinstance(stepper, BlockSteps) else None

    def discover(self) -> None:
        """Take in the optimizer's new parameters, and cut any whole state that they have."""
        entries, by_id = self._registry.entries, self._registry.by_id
        new = [p for p in parameters_of(self._optimizer) if type(p) is Shard and id(p) not in by_id]
        for param in new:
            name = getattr(param._distributed.owner, "name", "a parameter")
            geometry = Geometry.of(torch.empty(param.shape, device="meta"))
            by_id[id(param)] = ParamEntry(len(entries), name, param, geometry, movable=True)
            entries.append(by_id[id(param)])
        if new:
            holders = {entry.index: self._division(entry).holders for entry in entries}
            self.state.keep_part(holders, self._transport.rank)

    def follow(self, successors: Mapping[Shard, Tensor]) -> None:
        """Keep the state sharded, and usable for checkpoints, when the parameters become whole."""
        for entry in self._registry.entries:
            entry.param = successors.get(entry.param, entry.param)  # type: ignore[call-overload]
        self._registry.by_id = {id(entry.param): entry for entry in self._registry.entries}

    def retire(self) -> None:
        self.state.patience = TIMEOUT_BETWEEN_RUNS

    def release(self, device: torch.device | None = None) -> None:
        """Leave an ordinary optimizer behind, with whole state. All ranks must call it."""
        whole, self.state.holders = self.state.whole_state(device), {}
        self.state.unshard()
        self._optimizer.state = whole
        del vars(self._optimizer)["_lightning_dp_stepper"], vars(self._optimizer)["__getstate__"]

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Replace the shards with this rank's blocks. All ranks must enter it, after a negotiation."""
        self.discover()
        groups, by_id = self._optimizer.param_groups, self._registry.by_id
        lists = [group["params"] for group in groups]
        entries = [by_id[id(p)] for params in lists for p in params if id(p) in by_id and p.grad is not None]
        parts = self._own_blocks(entries)
        stand_ins = {id(param): part for param, part in parts}
        with self.state.opened(), quantised_state.stepping(self._optimizer, self._blocks, stand_ins):
            states = self._optimizer.state
            states.update((part, states[param]) for param, part in parts)  # Both keys lead to one dict.
            for group, params in zip(groups, lists, strict=True):
                stepped = (stand_ins.get(id(param), param) for param in params)
                group["params"] = [param for param in stepped if type(param) is not Shard]
            try:
                yield
            finally:
                for group, params in zip(groups, lists, strict=True):
                    group["params"] = params
                for _, part in parts:
                    del states[part]

    def return_borrowed(self) -> None:
        """Write the blocks that were stepped as copies to the shards. All ranks call it after a step."""
        rank, (borrowing, self._borrowing) = self._transport.rank, (self._borrowing, [])
        tails = []
        for local, division, stepped in borrowing:
            lent = division.stepped(rank).start - division.held(rank).start
            own = local[lent:]
            if stepped is not None:
                own.copy_(stepped[: len(own)])
            tail = local[:0] if stepped is None else stepped[len(own) :]
            tails.append((tail, min(division.block, division.shape.numel())))
        for (local, division, _), table in zip(borrowing, self._all_gather(tails), strict=True):
            start = division.held(rank).start
            if len(head := local[: division.stepped(rank).start - start]):
                borrower = (start - start % division.block) // division.chunk
                head.copy_(table[borrower, start - division.held(borrower).stop :][: len(head)])

    def _own_blocks(self, entries: Sequence[ParamEntry]) -> list[tuple[Tensor, Tensor]]:
        """Return each parameter of which this rank steps blocks, with these blocks and their gradient."""
        rank, parts, self._borrowing = self._transport.rank, [], []
        rows = [(entry, self._division(entry), _flat_weight_and_gradient(entry.param)) for entry in entries]
        heads = (
            (local[: division.block], min(division.block, division.chunk))
            for _, division, pair in rows
            if division.cuts_blocks
            for local in pair
        )
        tables = iter(self._all_gather(list(heads)))
        for entry, division, pair in rows:
            stepped, local = division.stepped(rank), pair[0]
            if division.cuts_blocks:
                pair = [_with_borrowed(each, next(tables), division, rank) for each in pair]
                self._borrowing.append((local, division, pair[0] if stepped else None))
            if stepped:
                part, gradient = (entry.geometry.view(each, 0, stepped).detach() for each in pair)
                part.grad = gradient
                parts.append((entry.param, part))
        return parts

    def _all_gather(self, parts: Sequence[tuple[Tensor, int]]) -> Sequence[Tensor]:
        """Pad each flat tensor to the given width. Return, for each, a table with a row from every rank."""
        if not parts:
            return []
        transport, widths = self._transport, [width for _, width in parts]
        dtype = torch.float64 if any(part.itemsize > 4 for part, _ in parts) else torch.float32
        own = torch.zeros(sum(widths), dtype=dtype, device=parts[0][0].device)
        for (part, _), slot in zip(parts, own.split(widths), strict=True):
            slot[: len(part)] = part
        rows = torch.empty(transport.world_size, len(own), dtype=dtype, device=transport.device)
        rows[transport.rank] = own
        transport.all_gather(rows.view(-1), range(0, rows.numel() + 1, len(own))).wait()
        return rows.to(own.device).split(widths, dim=1)

    def _division(self, entry: ParamEntry) -> _Division:
        if (shape := entry.geometry.shape) not in self._divisions:
            self._divisions[shape] = _Division(shape, self._transport.world_size, self._blocks.size)
        return self._divisions[shape]


def _flat_weight_and_gradient(shard: Any) -> list[Tensor]:
    return [shard._distributed.local.view(-1), shard.grad._local_tensor.detach().reshape(-1)]


def _with_borrowed(local: Tensor, heads: Tensor, division: _Division, rank: int) -> Tensor:
    """Return the elements that `rank` steps. Each row of `heads` has the first elements of one rank."""
    held, stepped = division.held(rank), division.stepped(rank)
    missing = stepped.stop - held.stop if stepped else 0
    lenders = heads[rank + 1 :][: -(-missing // heads.shape[1])]
    return torch.cat([local[stepped.start - held.start :], lenders.reshape(-1)[:missing].to(local.dtype)])
